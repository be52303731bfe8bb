//! A BERT-style transformer encoder in hpt, with random weights, on sequences of varying length.

use hpt::Tensor;
use hpt::common::TensorInfo;
use hpt::error::TensorError;
use hpt::ops::{Contiguous, FloatUnaryOps, Matmul, NormalizationOps, Random, ShapeManipulate};
use tensalloc_frameworks::{assert_close, assert_on_heap, report};

type Result<T> = std::result::Result<T, TensorError>;

const LAYERS: usize = 4;
const HEADS: i64 = 4;
const WIDTH: i64 = 128;
const HIDDEN: i64 = 4 * WIDTH;

struct Linear {
    weight: Tensor<f32>,
    bias: Tensor<f32>,
}

impl Linear {
    fn new(inputs: i64, outputs: i64) -> Result<Self> {
        let scale = (inputs as f32).sqrt().recip();
        Ok(Self {
            weight: Tensor::<f32>::randn([inputs, outputs])? * scale,
            bias: Tensor::<f32>::randn([outputs])? * scale,
        })
    }

    fn forward(&self, x: &Tensor<f32>) -> Result<Tensor<f32>> {
        Ok(x.matmul(&self.weight)? + &self.bias)
    }
}

struct Layer {
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    up: Linear,
    down: Linear,
}

impl Layer {
    const PARAMETERS: usize = (4 * WIDTH * WIDTH + 2 * WIDTH * HIDDEN) as usize;

    fn new() -> Result<Self> {
        Ok(Self {
            query: Linear::new(WIDTH, WIDTH)?,
            key: Linear::new(WIDTH, WIDTH)?,
            value: Linear::new(WIDTH, WIDTH)?,
            output: Linear::new(WIDTH, WIDTH)?,
            up: Linear::new(WIDTH, HIDDEN)?,
            down: Linear::new(HIDDEN, WIDTH)?,
        })
    }

    fn attend(&self, x: &Tensor<f32>) -> Result<Tensor<f32>> {
        let (tokens, depth) = (x.shape()[0], WIDTH / HEADS);
        let heads = |projection: &Linear, axes: [i64; 3]| {
            let split = projection.forward(x)?.reshape([tokens, HEADS, depth])?;
            split.permute(axes)?.contiguous()
        };
        let scores = heads(&self.query, [1, 0, 2])?.matmul(heads(&self.key, [1, 2, 0])?)?;
        let weights = (scores * (depth as f32).sqrt().recip()).softmax(2)?;
        let mixed = weights.matmul(heads(&self.value, [1, 0, 2])?)?;
        let joined = mixed.permute([1, 0, 2])?.contiguous()?;
        self.output.forward(&joined.reshape([tokens, WIDTH])?)
    }

    fn forward(&self, x: Tensor<f32>) -> Result<Tensor<f32>> {
        let x = (self.attend(&x)? + &x).layernorm([WIDTH], None, None, 1e-5)?;
        let fed = self.down.forward(&self.up.forward(&x)?.gelu()?)?;
        (fed + &x).layernorm([WIDTH], None, None, 1e-5)
    }
}

fn encode(layers: &[Layer], input: &Tensor<f32>) -> Result<Vec<f32>> {
    let output = layers.iter().try_fold(input.clone(), |x, layer| layer.forward(x))?;
    Ok(hpt::common::cpu::TensorLike::as_raw(&output).to_vec())
}

fn main() -> Result<()> {
    // hpt keeps freed tensors in a cache of its own, which tensalloc makes needless.
    hpt::utils::resize_cpu_lru_cache(1, 0);
    let layers = (0..LAYERS).map(|_| Layer::new()).collect::<Result<Vec<_>>>()?;
    report("weights");
    assert_on_heap(LAYERS * Layer::PARAMETERS * size_of::<f32>());

    let probe = Tensor::<f32>::randn([16, WIDTH])?;
    let before = encode(&layers, &probe)?;
    for tokens in [24, 64, 40] {
        encode(&layers, &Tensor::<f32>::randn([tokens, WIDTH])?)?;
        report(&format!("{tokens} tokens encoded"));
    }
    assert_close(&before, &encode(&layers, &probe)?);
    report("reused memory agrees");

    drop((layers, probe));
    tensalloc::trim();
    report("dropped and trimmed");
    Ok(())
}
