# evalfleet, with your suites and scorers in /evals. From the root of this repository:
#
#   docker build -f deploy/Dockerfile --build-context project=YOUR_FOLDER -t evalfleet .
ARG BASE=python:3.14-slim

# The example. A build context of the same name takes its place.
FROM scratch AS project
COPY deploy/project /

FROM ${BASE} AS install
# Debian packages that your requirements, scorers or tasks need.
ARG PACKAGES=""
# pip needs git for a git+https:// requirement, and a compiler for one that has no wheel.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends build-essential ca-certificates git ${PACKAGES}
# Such as [metrics,parquet]
ARG EXTRAS=""
COPY pyproject.toml README.md /source/
COPY evals_core /source/evals_core
COPY workers /source/workers
COPY orchestrator /source/orchestrator
RUN python -m venv /opt/evalfleet \
    && /opt/evalfleet/bin/pip install --no-cache-dir "/source${EXTRAS}"
COPY --from=project / /evals
WORKDIR /evals
RUN if [ -f requirements.txt ]; then \
        /opt/evalfleet/bin/pip install --no-cache-dir -r requirements.txt; \
    fi
# Keys, history and stores are dropped here, so that no layer of the image holds them.
RUN rm -rf .git .venv \
    && find . \( -name '.env*' -o -name '*.env' -o -name .evalfleet \) -prune -exec rm -rf {} +

FROM ${BASE}
ARG PACKAGES=""
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap git tini tzdata ${PACKAGES} \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp evalfleet \
    && install -d -o evalfleet -g evalfleet /store
COPY --from=install /opt/evalfleet /opt/evalfleet
COPY --from=install --chown=10001:10001 /evals /evals
ENV PATH=/opt/evalfleet/bin:$PATH EVALFLEET_STORE=/store
USER 10001:10001
WORKDIR /evals
# tini reaps the processes that scorers and tasks leave behind.
ENTRYPOINT ["tini", "--", "evalfleet"]
CMD ["--help"]
