"""An agent of the OpenAI Agents SDK (`pip install openai-agents`). It imports nothing from agent_rl."""

import agents
import openai

agents.set_tracing_disabled(True)  # The SDK would send each run to OpenAI.


def tasks(split: str) -> list[dict]:
    first = {"train": 100, "validation": 700, "test": 800}[split]
    return [{"id": f"order-{number}", "order": str(number)} for number in range(first, first + 100)]


async def run(task, base_url: str) -> bool:
    cancelled = []

    @agents.function_tool
    def cancel_order(order_id: str) -> str:
        """Cancels an order."""
        cancelled.append(order_id)
        return "OK."

    async with openai.AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        model = agents.OpenAIChatCompletionsModel("agent", client)
        agent = agents.Agent("Desk", instructions="You run an order desk.", tools=[cancel_order], model=model)
        try:
            await agents.Runner.run(agent, f"Cancel order {task.data['order']}.", max_turns=4)
        except (agents.MaxTurnsExceeded, agents.ModelBehaviorError):
            return False  # The model's fault, so it is an outcome. An exception would be left out.
    return cancelled == [task.data["order"]]
