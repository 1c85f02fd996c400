//! Mutations that keep a history well-formed. A random change of single bytes seldom reaches the fold.

use ciborium::Value;
use umbra_ledger::cbor;

use crate::records::{HEAD, RECORD};

/// A mutated history, or `None` to let the fuzzer apply its own mutation.
pub fn history(input: &[u8], seed: u32) -> Option<Vec<u8>> {
    let mut dice = Dice(seed.into());
    let steps = input.strip_prefix(&[RECORD])?.split(|byte| *byte == RECORD);
    let mut steps: Vec<Vec<u8>> = steps.map(<[u8]>::to_vec).collect();
    let one = dice.below(steps.len());
    let other = dice.below(steps.len());
    match dice.below(8) {
        0 => steps.push(steps[one].clone()),
        1 => steps.swap(one, other),
        2 | 3 => *steps[one].get_mut(dice.below(HEAD))? = dice.below(8) as u8,
        4 | 5 => {
            let step = &mut steps[one];
            let start = HEAD + step.get(HEAD..)?.iter().position(|byte| *byte == b' ')? + 1;
            let mut body = cbor::decode(&step.split_off(start)).ok()?;
            change(&mut body, &mut dice);
            step.extend(cbor::encode(&body));
        }
        _ => return None,
    }
    Some([vec![RECORD], steps.join(&RECORD)].concat())
}

/// Drops, repeats or changes one value somewhere within `value`.
fn change(value: &mut Value, dice: &mut Dice) {
    let is_here = dice.below(4) == 0;
    match value {
        Value::Map(fields) if !fields.is_empty() => {
            let at = dice.below(fields.len());
            if is_here { drop(fields.remove(at)) } else { change(&mut fields[at].1, dice) }
        }
        Value::Array(list) if !list.is_empty() => {
            let at = dice.below(list.len());
            match (is_here, dice.below(2)) {
                (true, 0) => drop(list.remove(at)),
                (true, _) => list.push(list[at].clone()),
                (false, _) => change(&mut list[at], dice),
            }
        }
        // The last byte of a placeholder selects its value.
        Value::Bytes(bytes) => {
            bytes.iter_mut().rev().take(1).for_each(|last| *last = dice.below(24) as u8)
        }
        Value::Integer(_) => {
            *value = [0, 1, 2, 3, u16::MAX.into(), u32::MAX.into(), u64::MAX][dice.below(7)].into();
        }
        Value::Bool(flag) => *flag = !*flag,
        _ => {
            let words = ["", "admin", "developer", "auditor", "dev", "stopped", "running", "work"];
            *value = words.get(dice.below(words.len() + 1)).map_or(Value::Null, |it| (*it).into());
        }
    }
}

/// Knuth's linear congruential generator.
struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % limit
    }
}
