"""Tiny models of other libraries, to be saved and loaded by name as their users' are."""

import string
import tempfile


def embedder():
    import sentence_transformers
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    words += [f"##{letter}" for letter in string.ascii_lowercase]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    with tempfile.TemporaryDirectory() as folder:
        transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
        transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
        return sentence_transformers.SentenceTransformer(folder, device="cpu")


def pipeline():
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(sample_size=8, layers_per_block=1, norm_num_groups=2, **blocks)
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
