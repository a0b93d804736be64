"""A round of FLARE (Greidi and Cohen, arXiv 2312.13795), of which a device takes three steps."""

from flare_client.rounds.residual import Update
from flare_client.training.learner import DivergedError, Learner
from flare_common.algorithms.base import Algorithm, Compressor, LocalRound
from flare_common.algorithms.baselines import Clip


def local_round(
    local: LocalRound, learner: Learner, algorithm: Algorithm, compressor: Compressor, digest: int
) -> Update:
    """Every algorithm runs this, with its own guides and compressor. If it raises, `a` is whole.

    `digest` is that of `g`.
    """
    # 1. Local optimisation: from w = g, take E steps, pulled towards g + a.
    learner.weights.load(local.g, digest=digest)
    guides = [make(local) for make in (*algorithm.guides, Clip)]
    trained = learner.train(local.k, local.settings, guides)
    if not local.w.sum().float().isfinite():
        raise DivergedError("the weights are no longer finite")
    heard = [guide for guide in guides if not (trained.noised and guide.tells_of_gradients)]
    notes = {name: note for guide in heard for name, note in guide.finish().items()}
    notes["start_loss"] = trained.start_loss
    # 2. Error accumulation: a += w − g.
    candidates = compressor.accumulate(local, notes)
    # 3. Sparsification: send the top entries of a, and take them out of it.
    payload = compressor.sparsify(local, candidates, notes)
    if candidates.w_is_g:
        learner.weights.holds(digest)
    # 4. Aggregation, g += the mean of the updates, is the server's: `algorithm.aggregator`.
    return Update(local.k, payload, trained.examples, trained.loss, trained.metrics, trained.clues)
