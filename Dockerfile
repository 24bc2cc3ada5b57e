# docker build --build-arg SGLANG_RELEASE=1.0.1 --tag specdial .
ARG SGLANG_RELEASE=1.0.1
ARG SGLANG_IMAGE=lmsysorg/sglang:v${SGLANG_RELEASE}
FROM ${SGLANG_IMAGE}

# For a nightly image, pass --build-arg PATCH_FLAGS=--allow-untested.
ARG PATCH_FLAGS=
COPY pyproject.toml README.md LICENSE /opt/specdial/
COPY overlay /opt/specdial/overlay
COPY patches /opt/specdial/patches
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir /opt/specdial \
    && python3 -m specdial apply-patches ${PATCH_FLAGS}
