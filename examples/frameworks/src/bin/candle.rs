//! Greedy decoding with candle's Qwen2, at a small size and with random weights.
//!
//! The key-value cache grows by a token a step, so no two steps allocate the same shapes.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{Activation, VarBuilder, VarMap};
use candle_transformers::models::qwen2::{Config, ModelForCausalLM};
use tensalloc_frameworks::{assert_close, assert_on_heap, report};

const CONFIG: Config = Config {
    vocab_size: 2048,
    hidden_size: 128,
    intermediate_size: 384,
    num_hidden_layers: 4,
    num_attention_heads: 8,
    num_key_value_heads: 2,
    max_position_embeddings: 256,
    sliding_window: 256,
    max_window_layers: 4,
    tie_word_embeddings: true,
    rope_theta: 10_000.0,
    rms_norm_eps: 1e-6,
    use_sliding_window: false,
    hidden_act: Activation::Silu,
};

/// The logits of the token that follows `tokens`, of which the cache holds the first `cached`.
fn predict(model: &mut ModelForCausalLM, tokens: &[u32], cached: usize) -> Result<Tensor> {
    let input = Tensor::new(&tokens[cached..], &Device::Cpu)?.unsqueeze(0)?;
    model.forward(&input, cached)?.flatten_all()
}

fn main() -> Result<()> {
    let weights = VarMap::new();
    let builder = VarBuilder::from_varmap(&weights, DType::F32, &Device::Cpu);
    let mut model = ModelForCausalLM::new(&CONFIG, builder)?;
    let parameters: usize = weights.all_vars().iter().map(|var| var.elem_count()).sum();
    report("weights");
    assert_on_heap(parameters * size_of::<f32>());

    let mut tokens: Vec<u32> = (1..=16).collect();
    let mut logits = predict(&mut model, &tokens, 0)?;
    for _ in 0..16 {
        tokens.push(logits.argmax(0)?.to_scalar()?);
        logits = predict(&mut model, &tokens, tokens.len() - 1)?;
    }
    report("16 tokens decoded");

    model.clear_kv_cache();
    let in_one_pass = predict(&mut model, &tokens, 0)?;
    assert_close(&logits.to_vec1()?, &in_one_pass.to_vec1()?);
    report("one pass agrees");

    drop((model, weights, logits, in_one_pass));
    tensalloc::trim();
    report("dropped and trimmed");
    Ok(())
}
