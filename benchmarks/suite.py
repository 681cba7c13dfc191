"""Times devabs beside eager and torch.compile on the project's own models. It needs ``pip install '.[bench]'``."""

import argparse
import sys
from collections.abc import Callable, Iterable

import levers
import models
import serving_table
import trainees
from decoding import Decoding
from serving import Serving

import devabs
from devabs.bench import table
from devabs.bench.command import add_options, bench
from devabs.bench.contenders import EAGER, Contender, by_hand
from devabs.bench.measure import Measurement
from devabs.bench.training import Training

SECOND_TIER, EAGER_BY_HAND = "second tier", "eager by hand"


class Inference(Measurement):
    seen, unseen = models.WORKLOADS, models.UNSEEN


class Levers(Inference):
    def _further(self, ours: Callable[..., Contender]) -> Iterable[Contender]:
        return levers.without_each(ours, self._config.device.type)


class SecondTier(Inference):
    """Times eager's kernels: as they are, captured by hand, and replayed by devabs."""

    is_explained = False

    def _contenders(self) -> Iterable[Contender]:
        fast = devabs.compile(self._model, device=self._config.device, backend="aot_eager")
        yield EAGER, lambda: self._model, None
        yield SECOND_TIER, lambda: fast, fast
        yield EAGER_BY_HAND, lambda: by_hand(self._model, self._inputs), None


class Steps(Training):
    seen, unseen = models.WORKLOADS | trainees.TRAINEES, trainees.UNSEEN


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="names, or file.py:function (default: those that were fitted to)")
    parser.add_argument("--unseen", action="store_true", help="add models that devabs was not fitted to")
    parser.add_argument("--levers", action="store_true", help="also time devabs with each optimisation off")
    use = add_options(parser)
    use.add_argument("--decode", action="store_true", help="time a decoder's step")
    use.add_argument("--serve", action="store_true", help="time requests whose sizes vary, by default for 36 rounds")
    options = parser.parse_args()
    if options.levers and (options.train or options.decode or options.serve):
        parser.error("--levers is for inference at fixed sizes. Leave it out.")
    if options.serve and (options.max_autotune or options.batch > 1):
        parser.error("--serve takes neither --max-autotune nor --batch. Leave them out.")
    chosen = {Serving: options.serve, Steps: options.train, Decoding: options.decode, Levers: options.levers}
    kind = next(filter(chosen.get, chosen), Inference)
    names = options.workloads or list(trainees.TRAINEES if options.train else kind.seen)
    names += kind.unseen if options.unseen else ()
    try:
        return bench(kind, names, options, serving_table, 36) if options.serve else bench(kind, names, options, table)
    except devabs.UsageError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
