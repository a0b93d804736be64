"""Submits a job as soon as every site has joined: ADMIN_KIT JOB DEVICES."""

import sys
import time
from pathlib import Path

from nvflare.fuel.flare_api.flare_api import new_secure_session

if __name__ == "__main__":
    kit, job, devices = sys.argv[1:]
    session = new_secure_session(Path(kit).name, kit, timeout=120)
    # Submitted sooner, the job would wait for the scheduler's next try, ten seconds on.
    while len(session.get_connected_client_list()) < int(devices):
        time.sleep(0.2)
    session.submit_job(job)
    session.close()
