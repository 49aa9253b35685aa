//! Trains a Llama by a scenario's settings, with burn's own layers, autodiff and AdamW.
//! `scenarios/burn` holds it to the built-in engine.

mod config;
mod gradients;
mod model;

use std::error::Error;
use std::process::ExitCode;

use burn::backend::Autodiff;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::optim::{AdamWConfig, GradientsAccumulator, GradientsParams, Optimizer};
use burn::prelude::*;
use clap::Parser;
use parity_burn::{Names, Settings};

use self::config::LlamaConfig;
use self::model::Llama;

#[cfg(feature = "cuda")]
type B = Autodiff<burn::backend::Cuda>;
#[cfg(not(feature = "cuda"))]
type B = Autodiff<burn::backend::Flex>;

/// A Llama in plain burn. `parity run` starts it, and gives it its settings.
#[derive(Parser)]
struct Arguments {
    /// Plant a bug: halve the gradients of this module
    #[arg(long, value_name = "MODULE")]
    halve_gradient: Option<String>,
}

fn main() -> ExitCode {
    match train(&Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn train(arguments: &Arguments) -> Result<(), Box<dyn Error>> {
    let settings = Settings::load()?;
    let Settings { training, strategy, .. } = &settings;
    let is_plain = settings.recipe.is_default() && training.ignore_id.is_none();
    if strategy.layout.ranks() > 1 || strategy.precision.name() != "fp32" || !is_plain {
        return Err("this trainer implements `single` in fp32, with no ignore_id or packing".into());
    }
    let config =
        LlamaConfig::read(settings.checkpoint.as_ref().ok_or("the scenario needs a [model]")?)?;
    let device = Default::default();
    let model = Llama::<B>::new(&config, training.seq_len, &device);
    let optimizer = AdamWConfig::new()
        .with_beta_1(training.betas[0] as f32)
        .with_beta_2(training.betas[1] as f32)
        .with_epsilon(training.eps as f32)
        .with_weight_decay(training.weight_decay as f32)
        .init();
    // This loads the scenario's seed.
    let (mut model, mut optimizer) = parity_burn::record_as(Names::PyTorch, model, optimizer);

    for step in 1..=settings.steps {
        let mut sum = GradientsAccumulator::new();
        for sequences in settings.batch(step).chunks(training.global_batch / strategy.microbatches)
        {
            let loss = mean_loss(&model, sequences, &device) / strategy.microbatches as f32;
            sum.accumulate(
                &model,
                GradientsParams::from_grads(parity_burn::backward(&loss), &model),
            );
        }
        let mut sum = sum.grads();
        if let Some(module) = &arguments.halve_gradient
            && gradients::scale(&model, &mut sum, module, 0.5) == 0
        {
            return Err(format!("--halve-gradient: the model has no module {module}").into());
        }
        let mut sum = parity_burn::before_clip(&model, sum);
        let clip = training.clip_factor(gradients::norm(&model, &sum));
        gradients::scale(&model, &mut sum, "", clip);
        model = optimizer.step(training.learning_rate(step), model, sum);
    }
    Ok(())
}

fn mean_loss(model: &Llama<B>, sequences: &[&[u32]], device: &Device<B>) -> Tensor<B, 1> {
    let tokens = sequences[0].len() - 1;
    let ids = TensorData::new(sequences.concat(), [sequences.len(), tokens + 1]);
    let ids = Tensor::<B, 2, Int>::from_data(ids, device);
    let inputs = ids.clone().narrow(1, 0, tokens);
    let targets = ids.narrow(1, 1, tokens);
    parity_burn::saw(&inputs);
    let logits = model.forward(inputs);
    CrossEntropyLossConfig::new().init(device).forward(logits.flatten(0, 1), targets.flatten(0, 1))
}
