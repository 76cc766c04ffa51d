import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, processors

from support.checkpoints import build_tokenizer


@pytest.fixture
def byte_level_folder(tmp_path):
    build_tokenizer().save_pretrained(tmp_path / "byte_level")
    return tmp_path / "byte_level"


@pytest.fixture
def sentencepiece_folder(tmp_path):
    """A vocabulary of Llama 2's kind: "▁" for a space, bytes for what it lacks, and a BOS."""
    merges = [("▁", "a"), ("a", "b"), ("▁a", "b"), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcé", *map("".join, merges)]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.save_pretrained(tmp_path / "sentencepiece")
    return tmp_path / "sentencepiece"


@pytest.fixture(params=["byte_level_folder", "sentencepiece_folder"])
def folder(request):
    return request.getfixturevalue(request.param)
