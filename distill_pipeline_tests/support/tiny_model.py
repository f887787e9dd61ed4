"""A tiny random Llama with SmolLM2's tokenizer and chat template."""

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_tiny_model(directory, chat_template=None):
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(
        vocab_size=len(tokenizer), num_key_value_heads=2, max_position_embeddings=8192, initializer_range=0.3, **sizes
    )
    LlamaForCausalLM(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)
