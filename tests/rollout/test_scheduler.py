"""The order of the scheduler's work depends on no clock."""

import concurrent.futures
import random
import threading
import time

import pytest

from agent_rl.rollout import scheduler
from agent_rl.sampling import SampleFuture


class Device:
    """Each reply takes as many calls as its episode asks for."""

    def __init__(self):
        self.running, self.batches, self.busy = {}, [], False

    def submit(self, episode, calls):
        self.running[episode] = [calls, future := SampleFuture()]
        return future

    def advance(self, meanwhile):
        self.batches.append(sorted(batch := dict(self.running)))
        end, self.busy = time.monotonic() + random.SystemRandom().random() * 0.002, True
        meanwhile(lambda: time.monotonic() > end)
        self.busy = False
        for episode, reply in batch.items():
            reply[0] -= 1
            if not reply[0]:
                self.running.pop(episode)[1].set_result(None)


@pytest.mark.parametrize("delay", [0, 1, 3])
def test_batches_do_not_depend_on_the_speed_of_environments(delay):
    def batches(speeds):
        device = Device()

        def play(number):
            lengths = random.Random(number)
            for _ in range(lengths.randint(1, 5)):
                yield pool.submit(time.sleep, speeds.random() * 0.004)
                yield device.submit(number, lengths.randint(1, 4))
            return number

        with concurrent.futures.ThreadPoolExecutor(5) as pool:
            assert scheduler.run([*map(play, range(12))], device.advance, 5, delay) == [*range(12)]
        return device.batches

    first, second = batches(random.Random(0)), batches(random.Random(1))
    assert first == second and max(map(len, first)) == 5


def test_sampling_goes_on_for_the_delay_while_an_environment_is_slow():
    device, answered = Device(), threading.Event()

    def advance(meanwhile):
        if len(device.batches) == 3:
            answered.set()
        device.advance(meanwhile)

    def slow():
        yield device.submit("slow", 1)
        in_time = yield pool.submit(answered.wait, 10)
        yield device.submit("slow", 1)
        return in_time

    def talkative():
        yield device.submit("talkative", 6)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert scheduler.run([slow(), talkative()], advance, 2, delay=3)[0]
    assert ["slow" in batch for batch in device.batches] == [True, False, False, False, True, False]


@pytest.mark.parametrize("delay", [None, 1, 2])
def test_a_plays_own_work_is_done_while_the_device_samples_for_others(delay):
    device, busy, answer = Device(), [], concurrent.futures.Future()
    answer.set_result(None)

    def turns():
        for _ in range(3):
            yield device.submit("turns", 1)
            busy.append(device.busy)
            yield answer
            busy.append(device.busy)

    def talkative():
        yield device.submit("talkative", 20)

    scheduler.run([turns(), talkative()], device.advance, 2, delay)
    assert busy == [True] * 6
