# Two nodes that share Redis and PostgreSQL. It needs DB_PASSWORD; see docs/deploying.md.
name: tidegate

x-node: &node
  build: .
  environment:
    TIDEGATE_STORE: redis://${REDIS_HOST:-redis}:${REDIS_PORT:-6379}
    # The omitted parts of the URL come from PostgreSQL's variables, which need no escaping.
    TIDEGATE_DATABASE: postgres://
    PGHOST: ${DB_HOST:-postgres}
    PGPORT: &db-port ${DB_PORT:-5432}
    PGDATABASE: &db-name ${DB_NAME:-tidegate}
    PGUSER: &db-user ${DB_USER:-tidegate}
    PGPASSWORD: &db-password ${DB_PASSWORD:?choose a password for PostgreSQL, and put it in .env}
    # A call from the host arrives from a private address of Docker's choosing, and not from loopback.
    # Narrow this before you publish a port beyond 127.0.0.1.
    TIDEGATE_CLIENT_NETWORKS: ${TIDEGATE_CLIENT_NETWORKS:-10.0.0.0/8,172.16.0.0/12,192.168.0.0/16}
    TIDEGATE_ADMIN_TOKEN: ${TIDEGATE_ADMIN_TOKEN:-}
  depends_on:
    redis: { condition: service_healthy }
    postgres: { condition: service_healthy }
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s
  restart: unless-stopped

# Mount the directory, because a single-file mount does not follow an editor's atomic rename.
x-rules: &rules ./deploy/rules:/etc/tidegate:ro

services:
  node-1:
    <<: *node
    ports: ["127.0.0.1:8080:8080"]
    volumes: [*rules, "node-1:/var/lib/tidegate"]

  node-2:
    <<: *node
    ports: ["127.0.0.1:8082:8080"]
    volumes: [*rules, "node-2:/var/lib/tidegate"]

  redis:
    image: redis:8
    command: [redis-server, --port, "${REDIS_PORT:-6379}", --appendonly, "yes"]
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "${REDIS_PORT:-6379}", ping]
      interval: 5s
      start_period: 30s
    volumes: ["redis:/data"]
    restart: unless-stopped

  postgres:
    image: postgres:18
    environment:
      PGPORT: *db-port
      POSTGRES_DB: *db-name
      POSTGRES_USER: *db-user
      POSTGRES_PASSWORD: *db-password
    healthcheck:
      # Over TCP, as the server that sets up a new volume listens on its socket alone.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, *db-user, --dbname, *db-name]
      interval: 5s
      start_period: 30s
    volumes: ["postgres:/var/lib/postgresql"]
    restart: unless-stopped

volumes:
  node-1:
  node-2:
  redis:
  postgres:
