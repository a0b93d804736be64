# The testbed: a SuperLink and DEVICES devices. `make testbed` drives it; see docs/guides/docker.md.
x-build: &build
  context: ..
  dockerfile: docker/Dockerfile
  network: ${BUILD_NETWORK:-default}
  args: [BASE, TORCH]  # From the environment, where set.

x-process: &process
  init: true
  restart: on-failure:3
  cap_drop: [ALL]
  depends_on:
    setup: {condition: service_completed_successfully}

services:
  setup:
    image: flare-server
    pull_policy: never
    network_mode: none
    healthcheck: {disable: true}
    volumes: ["server:/state", "data:/data"]
    command:
      - sh
      - -ec
      - |
        python -c 'import pathlib, flare_lab.digits as d; d.write_digits(pathlib.Path("/data"))'
        flare-server invite --devices ${DEVICES:-5} >/data/invite.txt
        # The server never sees the private key.
        [ -e /data/task.flare ] || {
          flare-server keygen /tmp/key && cp /tmp/key.pub /data/
          flare-server pack /source/tasks/flare_tasks/mnist_cnn.py --key /tmp/key --output /data/task.flare
          rm /tmp/key
        }

  superlink:
    <<: *process
    image: flare-server
    build: {<<: *build, target: server}
    volumes: ["server:/state", "data:/data:ro"]
    command:
      - superlink-run
      - >-
        task="/data/task.flare" run="/state/run" data="/data" threads=1
        min-devices=${DEVICES:-5} rounds="${ROUNDS-200}" set="${SETTINGS:-}"

  device:
    <<: *process
    image: flare-device
    build: {<<: *build, target: device}
    deploy:
      replicas: ${DEVICES:-5}
    mem_limit: ${DEVICE_MEMORY:-0}
    memswap_limit: ${DEVICE_MEMORY:-0}
    environment:
      DEVICES: ${DEVICES:-5}
    # /state has no name, so each replica gets its own.
    volumes: ["/state", "shares:/shares", "data:/data:ro"]
    entrypoint: /source/docker/testbed-device
    command: >-
      --server superlink:9092 --invite /data/invite.txt --data /data --threads 1
      --trust /data/key.pub --export /state/model.safetensors

networks:
  default:
    internal: true

volumes:
  data:
  server:
  shares:
