"""What the eager API costs on the host, beside torch.cuda's own calls."""

import timeit

import torch
from timing import interleaved

import devabs

STATEMENTS = ["current_stream()", "event.record()", "event.record(stream)", "event.wait()", "event.wait(stream)"]
STATEMENTS += ["stream.record_event(event)", "stream.wait_event(event)"]
REPEATS = 2000


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: median µs per call, torch.cuda and devabs")
    for statement in STATEMENTS:
        calls = {}
        for api in (torch.cuda, devabs):
            scope = {"current_stream": api.current_stream, "stream": api.Stream(), "event": api.Event()}
            scope["event"].record()
            timer = timeit.Timer(statement, globals=scope)
            calls[api.__name__] = lambda timer=timer: timer.timeit(REPEATS) / REPEATS * 1e6
        theirs, ours = interleaved(calls, lambda call: call(), 15).values()
        print(f"{statement:30}{theirs:7.2f}{ours:7.2f}{ours - theirs:+7.2f}")


if __name__ == "__main__":
    main()
