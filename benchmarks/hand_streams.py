"""A mixture of experts that places its experts on streams by hand, beside the same model on one stream."""

import copy

import torch
from timing import end_to_end, interleaved, on_device

import devabs
from devabs.bench.samples import SharedExpertBlock


class StreamedBlock(SharedExpertBlock):
    streams: list[torch.cuda.Stream]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h, main, outs = self.norm(x), torch.cuda.current_stream(), []
        for stream in self.streams:
            stream.wait_stream(main)
        for number, (g, u, d) in enumerate(zip(self.gate, self.up, self.down)):
            with torch.cuda.stream(self.streams[number % len(self.streams)]):
                outs.append(d(torch.nn.functional.silu(g(h)) * u(h)))
        share = self.router(h).softmax(-1)
        for stream in self.streams:
            main.wait_stream(stream)
        return x + outs[-1] + sum(share[:, i : i + 1] * o for i, o in enumerate(outs[:-1]))


def captured(fn: torch.nn.Module, x: torch.Tensor) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    graph = torch.cuda.CUDAGraph()
    for _ in range(3):
        fn(x)
    with torch.cuda.graph(graph):
        return graph, fn(x)


def main() -> None:
    torch.set_grad_enabled(False)
    plain = torch.nn.Sequential(*(SharedExpertBlock() for _ in range(4))).to("cuda", torch.bfloat16)
    streamed, streams = copy.deepcopy(plain), [torch.cuda.Stream() for _ in range(3)]
    for block in streamed:
        block.__class__, block.streams = StreamedBlock, streams
    x = torch.randn(8, 1024, device="cuda", dtype=torch.bfloat16)
    # With the library's kernels, as in the hand-captured graphs, only the streams differ.
    alike = {"streams": 1, "own_kernels": False}
    compiled = {
        name: devabs.compile(model, replay="require", fullgraph=True, **options)
        for name, model, options in [
            ("one stream", plain, alike),
            ("hand-streamed", streamed, alike),
            ("one stream, own kernels", plain, {"streams": 1}),
            ("hand-streamed, own kernels", streamed, {"streams": 1}),
        ]
    }
    by_hand = {
        "hand-captured, eager kernels": captured(streamed, x),
        "hand-captured, Inductor's kernels": captured(devabs.compile(streamed, streams=1, replay=False), x),
    }
    for _ in range(8):
        want = plain(x.normal_())
        for graph, _ in by_hand.values():
            graph.replay()
        for got in [fast(x) for fast in compiled.values()] + [y for _, y in by_hand.values()]:
            torch.testing.assert_close(got, want, rtol=0.05, atol=0.1)
    calls = {name: lambda fast=fast: fast(x) for name, fast in compiled.items()}
    calls |= {name: graph.replay for name, (graph, _) in by_hand.items()}
    whole, device = interleaved(calls, end_to_end, 200), interleaved(calls, on_device, 200)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: median µs, end to end and on the device")
    for name in calls:
        print(f"{name:36}{whole[name]:8.0f}{device[name]:8.0f}")


if __name__ == "__main__":
    main()
