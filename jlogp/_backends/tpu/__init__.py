"""The Pallas kernel for TPUs. Pallas is slow to import, so this is loaded only for `implementation="mosaic_tpu"`."""
