//! `matches` and `find` at a known cost.
//!
//! The library's compile their pattern at every call, to a size of 10 MB, and their `\w` spans all of
//! Unicode, which in Kubernetes it does not.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use kube_cel::cel::ExecutionError;
use kube_cel::cel::extractors::This;
use regex_automata::nfa::thompson::pikevm::PikeVM;
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_automata::util::syntax;

/// What one run of an expression may spend here, in steps of about a microsecond.
const BUDGET: u64 = 50_000;
const LARGEST_BYTES: usize = 256 << 10;
const STEPS_TO_COMPILE_THE_LARGEST: u64 = 5_000;
/// Folding the case of a class that spans Unicode takes long, and leaves little to measure.
const STEPS_FOR_A_UNICODE_CLASS: u64 = 5_000;
/// Patterns past this are compiled, and paid for, each time.
const STATES_KEPT: u64 = 4_000;

/// The compiled patterns of one expression.
#[derive(Default)]
pub struct Patterns {
    compiled: HashMap<String, PikeVM>,
    spent: u64,
}

thread_local! {
    /// The library gives a function no way to carry state.
    static IN_USE: RefCell<Patterns> = RefCell::default();
}

pub fn matches(
    This(text): This<Arc<String>>,
    pattern: Arc<String>,
) -> Result<bool, ExecutionError> {
    Ok(search("matches", &text, &pattern)?.is_some())
}

pub fn find(
    This(text): This<Arc<String>>,
    pattern: Arc<String>,
) -> Result<Arc<String>, ExecutionError> {
    Ok(search("find", &text, &pattern)?.unwrap_or_default().into())
}

fn search(function: &str, text: &str, pattern: &str) -> Result<Option<String>, ExecutionError> {
    let outcome = IN_USE.with_borrow_mut(|patterns| patterns.search(text, pattern));
    outcome.ok_or_else(|| ExecutionError::function_error(function, "invalid or too costly"))
}

impl Patterns {
    /// Runs an expression with these. Returns what they cost, and no outcome if that was too much.
    pub fn run<T>(&mut self, expression: impl FnOnce() -> T) -> (Option<T>, u64) {
        IN_USE.set(std::mem::take(self));
        let outcome = expression();
        *self = IN_USE.take();
        let spent = std::mem::take(&mut self.spent);
        ((spent <= BUDGET).then_some(outcome), spent.min(BUDGET))
    }

    fn spend(&mut self, steps: u64) -> Option<()> {
        self.spent = self.spent.saturating_add(steps);
        (self.spent <= BUDGET).then_some(())
    }

    fn search(&mut self, text: &str, pattern: &str) -> Option<Option<String>> {
        let machine = self.compiled.get(pattern).cloned().or_else(|| self.compile(pattern))?;
        self.spend(1 + states(&machine) * (text.len() as u64 + 1) / 100)?;
        let found = machine.find(&mut machine.create_cache(), text);
        Some(found.map(|it| String::from_utf8_lossy(&text.as_bytes()[it.range()]).into()))
    }

    fn compile(&mut self, pattern: &str) -> Option<PikeVM> {
        // Kubernetes has no flag `u`, which here would bring Unicode back unpaid for.
        let sets_u = |group: &str| {
            group
                .chars()
                .take_while(|it| it.is_ascii_alphabetic() || *it == '-')
                .any(|it| it == 'u')
        };
        if pattern.split("(?").skip(1).any(sets_u) {
            return None;
        }
        let machine = self.build(pattern, false).or_else(|| {
            self.spend(STEPS_FOR_A_UNICODE_CLASS * pattern.matches(['\\', '[']).count() as u64)?;
            self.build(pattern, true)
        })?;
        if self.compiled.values().chain([&machine]).map(states).sum::<u64>() <= STATES_KEPT {
            self.compiled.insert(pattern.into(), machine.clone());
        }
        Some(machine)
    }

    fn build(&mut self, pattern: &str, is_unicode: bool) -> Option<PikeVM> {
        self.spend(100 + pattern.len() as u64)?;
        let limits = thompson::Config::new()
            .utf8(false)
            .which_captures(WhichCaptures::Implicit)
            .nfa_size_limit(Some(LARGEST_BYTES));
        let syntax = syntax::Config::new().unicode(is_unicode).utf8(false);
        let machine = PikeVM::builder().syntax(syntax).thompson(limits).build(pattern).ok();
        self.spend(machine.as_ref().map_or(STEPS_TO_COMPILE_THE_LARGEST, |it| states(it) / 2))?;
        machine
    }
}

fn states(machine: &PikeVM) -> u64 {
    machine.get_nfa().states().len() as u64
}
