"""gpu-check in one file, for a GPU machine with no network, no SGLang and no kernel packages."""

# Set for the servers of a dry run. It names the file in which they list what they compile.
DRY_RUN = "SPECDIAL_DRY_RUN"
