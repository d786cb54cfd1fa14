//! What steady jobs cost, at half the memory that they need.

mod model;

use model::{Handle, MIB, Model};
use vramp_pool::sim::Call;

const LAYERS: u64 = 32;
const WEIGHT: u64 = 8 * MIB;
const ACTIVATION: u64 = 2 * MIB;

fn weights(model: &mut Model) -> Vec<Handle> {
    (0..LAYERS).map(|_| model.run(0, &[], WEIGHT).unwrap()).collect()
}

/// Returns each layer's input, and then the output. Without `saves`, only the output.
fn forward(model: &mut Model, weights: &[Handle], saves: bool) -> Vec<Handle> {
    let mut activations = vec![model.run(1, &[], ACTIVATION).unwrap()];
    for &weight in weights {
        let input = activations[activations.len() - 1];
        let output = model.run(2, &[(input, false), (weight, false)], ACTIVATION).unwrap();
        // These take time, in which the link can work.
        (3..6).for_each(|key| _ = model.run(key, &[(output, true)], 0));
        if !saves {
            model.free(activations.remove(0));
        }
        activations.push(output);
    }
    activations
}

fn evaluate(model: &mut Model, weights: &[Handle]) {
    forward(model, weights, false).into_iter().for_each(|output| model.free(output));
    model.sim().finish_all();
}

fn accumulate(model: &mut Model, weights: &[Handle], gradients: &[Handle]) {
    let mut activations = forward(model, weights, true);
    let mut above = activations.pop().unwrap();
    for ((&weight, &gradient), input) in weights.iter().zip(gradients).zip(activations).rev() {
        model.run(6, &[(above, false), (input, false), (gradient, true)], 0);
        let below = model.run(7, &[(above, false), (weight, false)], ACTIVATION).unwrap();
        (8..14).for_each(|key| _ = model.run(key, &[(below, true)], 0));
        model.free(input);
        model.free(std::mem::replace(&mut above, below));
    }
    model.free(above);
    model.sim().finish_all();
}

fn train(model: &mut Model, weights: &[Handle], gradients: &[Handle], batches: usize) {
    (0..batches).for_each(|_| accumulate(model, weights, gradients));
    for (&weight, &gradient) in weights.iter().zip(gradients) {
        model.run(14, &[(weight, true), (gradient, true)], 0);
    }
}

#[derive(Debug)]
struct Cost {
    to_card: u64,
    to_host: u64,
    maps: u64,
    /// The share of the bytes that were fetched only when an operator needed them.
    late: f64,
}

fn cost(model: &mut Model, work: impl FnOnce(&mut Model)) -> Cost {
    let (before, late) = (model.pager.totals(), model.fetched_late);
    let maps = model.sim().calls(Call::Map);
    work(model);
    model.validate();
    let after = model.pager.totals();
    assert_eq!(after.slow_operators, 0);
    let to_card = after.to_card - before.to_card;
    Cost {
        to_card,
        to_host: after.to_host - before.to_host,
        maps: model.sim().calls(Call::Map) - maps,
        late: (model.fetched_late - late) as f64 / to_card as f64,
    }
}

#[test]
fn a_cycle_of_weights_fetches_little_more_than_the_excess() {
    let excess = LAYERS * WEIGHT / 2;
    let mut model = Model::new(LAYERS * WEIGHT - excess, 1024 * MIB);
    let weights = weights(&mut model);
    (0..6).for_each(|_| evaluate(&mut model, &weights));
    let cost = cost(&mut model, |model| (0..4).for_each(|_| evaluate(model, &weights)));
    println!("{cost:?}");
    assert!((4 * excess..4 * excess * 13 / 10).contains(&cost.to_card), "{cost:?}");
    assert!(cost.maps == 0 && cost.to_host <= WEIGHT && cost.late < 0.1, "{cost:?}");
    model.finish();
}

#[test]
fn gradient_accumulation_is_followed() {
    let mut model = Model::new(LAYERS * (2 * WEIGHT + ACTIVATION) / 2, 1024 * MIB);
    let (weights, gradients) = (weights(&mut model), weights(&mut model));
    (0..4).for_each(|_| train(&mut model, &weights, &gradients, 3));
    let cost = cost(&mut model, |model| train(model, &weights, &gradients, 3));
    println!("{cost:?}");
    assert!(cost.maps == 0 && cost.late < 0.1, "{cost:?}");
    model.finish();
}

#[test]
fn an_evaluation_between_epochs_is_followed() {
    let mut model = Model::new(LAYERS * WEIGHT * 3 / 4, 1024 * MIB);
    let (weights, gradients) = (weights(&mut model), weights(&mut model));
    for epoch in 0..3 {
        let train = |model: &mut Model| (0..5).for_each(|_| train(model, &weights, &gradients, 1));
        let training = cost(&mut model, train);
        let evaluation = cost(&mut model, |model| (0..5).for_each(|_| evaluate(model, &weights)));
        println!("{training:?} {evaluation:?}");
        assert!(epoch == 0 || training.late < 0.2, "{training:?}");
        assert!(epoch == 0 || evaluation.late < 0.2, "{evaluation:?}");
    }
    model.finish();
}
