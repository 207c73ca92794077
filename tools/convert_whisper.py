"""Makes ggml-model.bin of a Whisper on the Hugging Face hub, by whisper.cpp's own script.

Usage: convert_whisper.py <whisper.cpp's source> <model> <folder>
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import numpy as np
import transformers

source, name, folder = sys.argv[1:]
files = huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
filters = transformers.WhisperFeatureExtractor.from_pretrained(files).mel_filters.T
Path(folder).mkdir(parents=True, exist_ok=True)
with tempfile.TemporaryDirectory(dir=folder) as work:
    assets = Path(work, "whisper/assets")  # where the script looks, in OpenAI's repository
    assets.mkdir(parents=True)
    np.savez(assets / "mel_filters.npz", **{f"mel_{len(filters)}": filters.astype(np.float32)})
    script = f"{source}/models/convert-h5-to-ggml.py"
    subprocess.run([sys.executable, script, files, work, work], check=True, stdout=subprocess.PIPE)
    Path(work, "ggml-model.bin").rename(Path(folder, "ggml-model.bin"))
