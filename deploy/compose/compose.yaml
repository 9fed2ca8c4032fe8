# A whole installation on one machine. In this folder:
#
#   ../new-secrets.sh .env
#   echo EVALS_FOLDER=/your/folder >>.env
#   docker compose up --build --detach
name: evalfleet

x-fleet: &fleet
  EVALFLEET_REDIS_URL: redis://:${REDIS_PASSWORD:?run ../new-secrets.sh .env}@redis:6379/0

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-evalfleet: &evalfleet
  <<: *confined
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
    additional_contexts:
      project: ${EVALS_FOLDER:-../project}
    args: [EXTRAS, PACKAGES]
  tmpfs: ["/tmp:exec,mode=1777"] # agent tasks run programs there
  stop_grace_period: 30s
  depends_on:
    redis: {condition: service_healthy}

services:
  redis:
    <<: *confined
    image: redis:7.4-alpine
    user: redis
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run ../new-secrets.sh .env}
    # The settings come on standard input, since every user of the host can see a command line.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<EOF
        requirepass $$REDISCLI_AUTH
        maxmemory 768mb
        maxmemory-policy noeviction
        save ""
        EOF
    healthcheck:
      test: [CMD, sh, -c, "redis-cli ping | grep -q PONG"]
      interval: 5s

  worker:
    <<: *evalfleet
    command:
      - worker
      - campaign.yaml
      - --concurrency=2
      - --max-memory=1024
      - --heartbeat-file=/tmp/heartbeat
      - --log-json
    environment: *fleet
    env_file: [{path: keys.env, required: false}]
    deploy:
      replicas: ${WORKERS:-2}
    healthcheck:
      test: [CMD, sh, -c, "find /tmp/heartbeat -newermt '30 seconds ago' | grep -q ."]
      interval: 10s
      start_period: 5m

  scheduler:
    <<: *evalfleet
    command: [campaign, serve, campaign.yaml, --log-json]
    environment: *fleet
    env_file:
      - {path: keys.env, required: false}
      - {path: webhooks.env, required: false}
    volumes: ["store:/store"]

  dashboard:
    <<: *evalfleet
    command: [serve, --host=0.0.0.0, --port=8377, --log-json]
    environment:
      <<: *fleet
      EVALFLEET_DASHBOARD_TOKEN: ${EVALFLEET_DASHBOARD_TOKEN:?run ../new-secrets.sh .env}
    volumes: ["store:/store"] # SQLite needs to write there even to read
    ports: ["127.0.0.1:8377:8377"]
    healthcheck:
      test:
        - CMD
        - python
        - -Ic
        - import http.client as h; c = h.HTTPConnection('127.0.0.1:8377'); c.request('GET', '/healthz'); assert c.getresponse().status == 200
      interval: 30s
      start_period: 30s

volumes:
  # SQLite files. Keep them on a local or block device, never on a network file system.
  store:
