"""Conversion of a Llama-architecture Hub model to GGUF, which llama.cpp's packages lack."""

import json
from pathlib import Path


def write_gguf(model_id, output_path):
    import gguf
    import numpy as np
    from huggingface_hub import snapshot_download
    from safetensors import deserialize

    file_patterns = ["*.json", "*.txt", "*.safetensors"]
    directory = Path(snapshot_download(model_id, allow_patterns=file_patterns))
    config = json.loads((directory / "config.json").read_text())
    writer = gguf.GGUFWriter(output_path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    ids_by_token = tokenizer["model"]["vocab"]
    special_tokens = {token["content"] for token in tokenizer["added_tokens"]}
    tokens, token_type = sorted(ids_by_token, key=ids_by_token.get), gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [token_type.CONTROL if token in special_tokens else token_type.NORMAL for token in tokens]
    )
    gguf.SpecialVocab(directory, load_merges=True).add_to_gguf(writer)

    tensor_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head_size = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in deserialize((directory / "model.safetensors").read_bytes()):
        assert tensor["dtype"] == "BF16"  # the upper half of a float32
        bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
        values = bits.view(np.float32).reshape(tensor["shape"])
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp applies RoPE to adjacent rows, and transformers to a head's two halves.
            halves = values.reshape(-1, 2, half_head_size, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        values = values.astype(np.float16) if values.ndim > 1 else values
        writer.add_tensor(tensor_names.get_name(name, try_suffixes=[".weight"]), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
