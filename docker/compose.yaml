# The testbed: a SuperLink and DEVICES devices. `make testbed` drives it; see docs/guides/docker.md.
# The profile `gateways` is a second fleet, behind HAProxy, two gateways and NATS.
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

x-plumbing: &plumbing
  profiles: [gateways]
  image: flare-plumbing

services:
  setup: &setup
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
        for key in $${KEYS:-}; do [ -e "$$key/gateway.json" ] || flare-server certify "$$key"; done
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

  device: &device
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

  fleet-setup:
    <<: *setup
    profiles: [gateways]
    environment: {KEYS: /keys/1 /keys/2}
    volumes: ["run:/state", "run-data:/data", "key-1:/keys/1", "key-2:/keys/2"]

  broker-setup:
    <<: *plumbing
    build: {<<: *build, dockerfile: docker/Dockerfile.plumbing}
    network_mode: none
    volumes: ["broker:/broker", "access:/access"]
    command:
      - sh
      - -ec
      - |
        [ ! -e /broker/nats.conf ] || exit 0
        openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 3650 \
          -subj /CN=broker -addext subjectAltName=DNS:broker \
          -keyout /broker/broker.key -out /access/broker.pem
        openssl rand -hex 24 >/access/login
        echo "tls {cert_file: /access/broker.pem, key_file: /broker/broker.key}
        authorization {token: \"$$(cat /access/login)\"}" >/broker/nats.conf

  broker:
    <<: [*plumbing, *process]
    depends_on:
      broker-setup: {condition: service_completed_successfully}
    volumes: ["broker:/broker:ro", "access:/access:ro"]
    networks: [backbone]
    command: /usr/sbin/nats-server -c /broker/nats.conf

  run: &on-broker
    <<: *process
    profiles: [gateways]
    image: flare-server
    pull_policy: never
    depends_on:
      fleet-setup: {condition: service_completed_successfully}
      broker: {condition: service_started}
    volumes: ["run:/state", "run-data:/data:ro", "access:/access:ro"]
    networks: [backbone]
    command: >-
      sh -c 'exec flare-server run --task /data/task.flare --run /state/run --data /data --threads 1
      --min-devices ${DEVICES:-5} $${0:+--rounds $$0} $$(for s in ${SETTINGS:-}; do echo --set $$s; done)
      --listen off --broker nats://broker --broker-login /access/login --broker-ca /access/broker.pem'
      "${ROUNDS-200}"

  gateway-1: &gateway
    <<: *on-broker
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 9092))"]
    # It has its own key, and nothing else of the fleet's.
    volumes: ["key-1:/key:ro", "access:/access:ro"]
    networks: [backbone, default]
    command: >-
      flare-server gateway --fleet /key
      --broker nats://broker --broker-login /access/login --broker-ca /access/broker.pem

  gateway-2:
    <<: *gateway
    volumes: ["key-2:/key:ro", "access:/access:ro"]

  balancer:
    <<: [*plumbing, *process]
    depends_on: [run, gateway-1, gateway-2]
    command: /usr/sbin/haproxy -f /etc/haproxy/haproxy.cfg

  balanced-device:
    <<: *device
    profiles: [gateways]
    depends_on: [balancer]
    volumes: ["/state", "run-shares:/shares", "run-data:/data:ro"]
    command: >-
      --server balancer:9092 --invite /data/invite.txt --data /data --threads 1
      --trust /data/key.pub --export /state/model.safetensors

networks:
  backbone:
    internal: true
  default:
    internal: true

volumes:
  data:
  server:
  shares:
  access:
  broker:
  key-1:
  key-2:
  run:
  run-data:
  run-shares:
