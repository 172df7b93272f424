import lampwork as lw
from examples import decode_loop
from tests.engines import slow_with_inductor


@slow_with_inductor
def test_the_decode_loop_gives_what_eager_gives_each_request_alone(device):
    model, batched, alone = decode_loop.Model().to(device), decode_loop.some_requests(), decode_loop.some_requests()
    replays = lw.counters.replays
    with lw.counters.expect(graphs=1, captures=(decode_loop.LAYERS + 1) * len(decode_loop.REPLAY_SIZES)):
        decode_loop.serve(model, batched, device=device)
    assert lw.counters.replays > replays
    decode_loop.serve(model.forward, alone, largest_batch=1, device=device)
    assert [request.tokens for request in batched] == [request.tokens for request in alone]
    assert all(len(request.tokens) == request.length for request in batched)
