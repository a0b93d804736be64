"""Writes the FedAvg job to a folder: FOLDER SETTINGS, the second as JSON."""

import json
import shlex
import sys
from pathlib import Path

from nvflare.apis.dxo import DataKind
from nvflare.app_opt.pt.quantization.dequantizer import ModelDequantizer
from nvflare.app_opt.pt.quantization.quantizer import ModelQuantizer
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.client.config import TransferType

from benchmarks.peers.nvflare_job.server import ScoringPersistor

QUICK_REQUESTS = 0.2
QUICK_CHECKS = 0.05


def export(
    folder,
    *,
    job,
    data,
    metrics,
    devices,
    rounds,
    steps,
    tuned,
    eval_every,
    quantisation,
    quick_polls,
):
    recipe = FedAvgRecipe(
        name=folder.name,
        min_clients=devices,
        num_rounds=rounds,
        model_persistor=ScoringPersistor(job, data, metrics, eval_every),
        train_script=str(Path(__file__).with_name("client.py")),
        train_args=shlex.join(map(str, (job, data, devices, steps, int(tuned)))),
        # A round's change has a narrower range than the weights, so it takes fewer bits.
        params_transfer_type=TransferType.DIFF if quantisation else TransferType.FULL,
        aggregator_data_kind=DataKind.WEIGHT_DIFF if quantisation else DataKind.WEIGHTS,
    )
    if quantisation:
        recipe.add_server_output_filter(ModelQuantizer(quantisation), ["train"])
        recipe.add_client_input_filter(ModelDequantizer(), ["train"])
        recipe.add_client_output_filter(ModelQuantizer(quantisation), ["train"])
        recipe.add_server_input_filter(ModelDequantizer(), ["train"])
    recipe.export(str(folder.parent))
    if quick_polls:
        (path,) = folder.glob("*/config/config_fed_server.json")
        config = json.loads(path.read_text())
        config["server"] = {"task_request_interval": QUICK_REQUESTS}
        config["workflows"][0]["args"]["task_check_period"] = QUICK_CHECKS
        path.write_text(json.dumps(config))


if __name__ == "__main__":
    export(Path(sys.argv[1]), **json.loads(sys.argv[2]))
