"""Launches one of the bundle's servers. Each process that SGLang spawns imports this again."""

import os

from specdial.tools.gpucheck import audit
from specdial_dev.bundle import DRY_RUN, standins

if os.environ.get("SPECDIAL_CPU") != "1":
    standins.install()
if os.environ.get(DRY_RUN):
    from specdial_dev.bundle.dry import attention, device, nvcc_kernels, triton_kernels

    for part in (device, triton_kernels, nvcc_kernels, attention):
        part.install()

audit.enter(__name__)
