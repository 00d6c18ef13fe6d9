"""The classifier signal: a text model that shares no weights with the served one."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from guard.core.arrays import Floats
from guard.engines.hub import locate, revision_of
from guard.signals.manifest import Classifier

_BATCH = 16
_CACHED_WINDOWS = 4096


def windows(length: int, size: int, stride: int) -> list[slice]:
    """Overlapping windows that cover `length` tokens. The last one ends where the text does."""
    last = max(0, length - size)
    return [slice(start, start + size) for start in [*range(0, last, stride), last]]


class TextModel:
    """Features of each window of a text. Not safe to call from two threads at once."""

    def __init__(self, spec: Classifier, threads: int = 1) -> None:
        folder = locate(spec.model, spec.revision, ["tokenizer.json", "onnx/model.onnx"])
        self.spec = spec.model_copy(update={"revision": revision_of(spec.model, folder)})
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # a typed [SEP] is text
        sample = self._tokenizer.encode("a")
        own = [i for i, special in enumerate(sample.special_tokens_mask) if not special]
        self._opening, self._closing = sample.ids[: own[0]], sample.ids[own[-1] + 1 :]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(
            folder / "onnx/model.onnx", options, providers=["CPUExecutionProvider"]
        )
        # Earlier messages come back in every turn of a conversation. Keys are hashes, not text.
        self._seen: OrderedDict[bytes, Floats] = OrderedDict()

    def features(self, texts: Sequence[str]) -> list[Floats]:
        """[windows, features] for each text."""
        encodings = self._tokenizer.encode_batch(list(texts), add_special_tokens=False)
        pieces = [self._windows_of(encoding.ids) for encoding in encodings]
        distinct = {key: ids for text in pieces for key, ids in text}
        known = {key: self._seen.pop(key) for key in distinct if key in self._seen}
        new = sorted(distinct.keys() - known.keys(), key=lambda key: (len(distinct[key]), key))
        for start in range(0, len(new), _BATCH):
            keys = new[start : start + _BATCH]
            known |= zip(keys, self._run([distinct[key] for key in keys]), strict=True)
        self._seen |= known
        while len(self._seen) > _CACHED_WINDOWS:
            self._seen.popitem(last=False)
        return [np.stack([known[key] for key, _ in text]) for text in pieces]

    def _windows_of(self, ids: list[int]) -> list[tuple[bytes, list[int]]]:
        cuts = windows(len(ids), self.spec.window, self.spec.stride)
        rows = [self._opening + ids[cut] + self._closing for cut in cuts]
        return [(hashlib.sha256(np.array(row).tobytes()).digest(), row) for row in rows]

    def _run(self, rows: list[list[int]]) -> Floats:
        ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
        mask = np.zeros_like(ids)
        for index, row in enumerate(rows):
            ids[index, : len(row)], mask[index, : len(row)] = row, 1
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        wanted = {entry.name: inputs[entry.name] for entry in self._session.get_inputs()}
        states: Any = self._session.run(None, wanted)[0]  # [rows, tokens, width]
        summed = (states * mask[:, :, None].astype(np.float32)).sum(axis=1)
        embeddings: Floats = summed / np.linalg.norm(summed, axis=1, keepdims=True)
        return embeddings


def head_logit(features: Floats, weights: Floats, bias: float) -> float:
    """The highest logit among windows [windows, features]."""
    return float((features @ weights).max() + bias)
