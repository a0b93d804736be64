"""The training script of each site: JOB DATA DEVICES STEPS TUNED."""

import sys

import nvflare.client as site

from benchmarks.peers.learning import Learner


def main():
    (job, data), (devices, steps, tuned) = sys.argv[1:3], map(int, sys.argv[3:])
    site.init()
    learner = Learner(job, data, int(site.get_site_name().removeprefix("site-")), devices, tuned)
    while site.is_running():
        task = site.receive()
        weights = learner.train(task.params, task.current_round + 1, steps)
        site.send(site.FLModel(params=weights, meta={"NUM_STEPS_CURRENT_ROUND": steps}))


if __name__ == "__main__":
    main()
