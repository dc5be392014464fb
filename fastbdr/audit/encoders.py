"""Embeds texts and images with pretrained Hugging Face models."""

from collections.abc import Sequence
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm
lazy import transformers

from fastbdr.audit.images import iter_readable_images, open_image
from fastbdr.errors import InputError

DEFAULT_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_IMAGE_MODEL = "facebook/dinov2-small"

_MAX_TOKEN_COUNT = 512
_TOKENS_PER_BATCH = 1024
_TEXT_CHUNK_SIZE = 16_384
_IMAGE_BATCH_SIZE = 8
_MIN_DECODED_SIZE = 512


class TextEncoder:
    """Sentence embeddings: the mean of the token embeddings, normalized to unit length."""

    def __init__(self, model_name: str | None, device: str) -> None:
        self.model_name = model_name or DEFAULT_TEXT_MODEL
        self._model = _load_model(self.model_name, "input_ids").to(device)
        self._tokenizer = _load_pretrained(transformers.AutoTokenizer, self.model_name)
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return embeddings [len(texts), hidden_size]. Texts are truncated to 512 tokens."""
        embeddings = np.empty((len(texts), self._model.config.hidden_size), np.float32)
        max_length = min(self._tokenizer.model_max_length, _MAX_TOKEN_COUNT)
        progress = tqdm(None, "Embedding", len(texts), unit=" texts", mininterval=1, delay=1)
        with progress:
            for start in range(0, len(texts), _TEXT_CHUNK_SIZE):
                chunk = list(texts[start : start + _TEXT_CHUNK_SIZE])
                token_ids = self._tokenizer(chunk, truncation=True, max_length=max_length).input_ids
                # Batches of similar length need little padding.
                order = np.argsort([-len(ids) for ids in token_ids], stable=True)
                while len(order):
                    batch_size = _TOKENS_PER_BATCH // max(1, len(token_ids[order[0]]))
                    batch, order = order[:batch_size], order[batch_size:]
                    embeddings[start + batch] = self._embed_batch([token_ids[i] for i in batch])
                    progress.update(len(batch))
        return embeddings

    def _embed_batch(self, token_ids: list[list[int]]) -> NDArray[np.float32]:
        inputs = self._tokenizer.pad({"input_ids": token_ids}, return_tensors="pt")
        hidden = _compute_hidden_states(self._model, **inputs)
        return F.normalize((hidden * inputs.attention_mask[..., None]).sum(1)).numpy()


class ImageEncoder:
    """Image embeddings of unit length, from a vision transformer or a CNN."""

    def __init__(self, model_name: str | None, device: str) -> None:
        self.model_name = model_name or DEFAULT_IMAGE_MODEL
        self._model = _load_model(self.model_name, "pixel_values").to(device)
        self._processor = _load_pretrained(transformers.AutoImageProcessor, self.model_name)

    def embed(self, paths: Sequence[Path]) -> dict[Path, NDArray[np.float32]]:
        """Return the embedding of each readable image in `paths`."""
        read = partial(open_image, min_size=_MIN_DECODED_SIZE)
        embeddings: dict[Path, NDArray[np.float32]] = {}
        readable = iter_readable_images(paths, read, "Embedding")
        for batch in batched(readable, _IMAGE_BATCH_SIZE, strict=False):
            batch_paths, images = zip(*batch, strict=True)
            pixels = self._processor(list(images), return_tensors="pt").pixel_values
            hidden = _compute_hidden_states(self._model, pixel_values=pixels)
            embeddings.update(zip(batch_paths, _pool_features(hidden).numpy(), strict=True))
        return embeddings


@torch.inference_mode()
def _compute_hidden_states(model: Any, **inputs: Tensor) -> Tensor:
    """Return the last hidden states, in float32 on the CPU."""
    # Native bfloat16 halves a CPU's time, at a cosine distance below 1e-4 from float32.
    with torch.autocast("cpu", enabled=bool(torch.cpu.get_capabilities().get("avx512_bf16"))):
        outputs = model(**{name: tensor.to(model.device) for name, tensor in inputs.items()})
    hidden: Tensor = outputs.last_hidden_state
    return hidden.float().cpu()


def _pool_features(hidden: Tensor) -> Tensor:
    """Average a CNN's feature map, or concatenate a transformer's class token and mean token."""
    if hidden.ndim == 4:
        return F.normalize(hidden.mean((2, 3)))
    return F.normalize(torch.cat([F.normalize(hidden[:, 0]), F.normalize(hidden.mean(1))], 1))


def _load_model(name: str, input_name: str) -> Any:
    model = _load_pretrained(transformers.AutoModel, name, dtype=torch.float32)
    if model.config.is_encoder_decoder:
        model = model.get_encoder()
    # CLIP and similar models have one encoder for each modality.
    is_text = input_name == "input_ids"
    model = getattr(model, "text_model" if is_text else "vision_model", model)
    if model.main_input_name != input_name:
        raise InputError(f"--model must encode {'text' if is_text else 'images'}, got {name}")
    return model.eval()


def _load_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"cannot load the model {name}; check the connection, or pass another Hugging Face "
            f"name or a local directory as --model ({cause})"
        ) from error
