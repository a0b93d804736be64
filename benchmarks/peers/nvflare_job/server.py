"""The server's hook: it supplies the first model, and scores each round's in place of saving it."""

from itertools import count

import torch
from nvflare.app_common.abstract.model import ModelLearnableKey, make_model_learnable
from nvflare.app_common.abstract.model_persistor import ModelPersistor

from benchmarks.peers.learning import Scorer, first_model


class ScoringPersistor(ModelPersistor):
    def __init__(self, job, data, metrics, eval_every):
        super().__init__()
        # The job's export finds the arguments by these names.
        self.job, self.data, self.metrics, self.eval_every = job, data, metrics, eval_every

    def load_model(self, fl_ctx):
        self._scorer, self._rounds = (
            Scorer(self.job, self.data, self.metrics, self.eval_every),
            count(1),
        )
        arrays = {
            name: tensor.numpy() for name, tensor in first_model(self.job).state_dict().items()
        }
        return make_model_learnable(arrays, {})

    def save_model(self, model, fl_ctx):
        arrays = model[ModelLearnableKey.WEIGHTS]
        weights = {name: torch.as_tensor(array) for name, array in arrays.items()}
        self._scorer.close_round(next(self._rounds), weights)
