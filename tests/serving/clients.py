"""What the tests of the server share."""

import json
import urllib.error
import urllib.request

from agent_rl import make_batch


def post(client, body, path="chat/completions", **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    try:
        response = urllib.request.urlopen(urllib.request.Request(f"{client.base_url}{path}", data, headers))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)


def assert_trained_as_sampled(episode, requests):
    """What training rebuilds before each action is what the sampler was given."""
    starts = []
    for segment in make_batch([[episode]]).segments([0]):
        actions = set(segment.actions.tolist())
        starts += [segment.ids[:at].tolist() for at in sorted(actions) if at - 1 not in actions]
    assert starts == [list(request.ids) for request in requests]
