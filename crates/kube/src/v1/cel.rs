//! Evaluates a selector's CEL on a device, as the scheduler does.
//!
//! The library has no limit on effort, recurses, and panics on some input. So an expression is
//! weighed before it runs, and runs on a thread of its own.

mod outline;
mod patterns;

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};

use gpu_dra_engine::matcher::{Reads, SelectorError, SelectorFault};
use gpu_dra_planner::parse_quantity;
use gpu_dra_v1::names::DRIVER;
use k8s_openapi::api::resource::v1::{Device, DeviceAttribute};
use kube_cel::KubeCelExt;
use kube_cel::cel::common::ast::{CallExpr, Expr, LiteralValue};
use kube_cel::cel::parser::Parser;
use kube_cel::cel::{Context, ExecutionError, IdedExpr, Value};

use outline::{Outline, too_heavy, unsupported};
use patterns::Patterns;

/// The API server's limit.
const LONGEST_EXPRESSION: usize = 10 * 1024;
const DEEPEST_NESTING: u16 = 32;
/// Enough for the longest chain of operators. Only what is used takes memory.
const STACK_BYTES: usize = 256 << 20;
const STEPS_TO_COMPILE_A_BYTE: u64 = 40;
/// An ordinary run takes less, and may be made for each GPU of any cluster.
const ORDINARY_RUN: u64 = 1_000;
/// What all runs of one expression together may take beyond that.
const EXCESS_ALLOWED: u64 = 300_000;

/// The expressions that have been seen, by their text.
#[derive(Default)]
pub struct Programs(BTreeMap<String, Result<Program, SelectorFault>>);

/// An expression that is safe to run.
struct Program {
    tree: IdedExpr,
    outline: Outline,
    patterns: Patterns,
    excess: u64,
    /// By all that it reads of a device. A cluster has many devices, and few that differ in that.
    verdicts: HashMap<String, Result<bool, SelectorFault>>,
}

/// The functions of Kubernetes' CEL.
struct Library(Context<'static>);

static STOCK: LazyLock<Library> = LazyLock::new(|| Library(Context::default().with_all()));
static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    let mut functions = Context::default().with_all();
    functions.add_function("matches", patterns::matches);
    functions.add_function("find", patterns::find);
    functions.add_function("quantity", quantity);
    Library(functions)
});

/// The library's arithmetic overflows unnoticed, so it gets only what is safe in 128 bits.
fn quantity(text: Arc<String>) -> Result<Value, ExecutionError> {
    let (number, exponent) = text.split_once(['e', 'E']).unwrap_or((&text, ""));
    let decimals = number.split_once('.').map_or(0, |(_, digits)| digits.len() as i64);
    let exponent = exponent.parse().unwrap_or(if text.ends_with(['n', 'u', 'm']) { -9 } else { 0 });
    let is_safe = parse_quantity(text.trim_start_matches('-')).is_ok() && exponent >= decimals - 12;
    let value = is_safe.then(|| STOCK.call("quantity", &text)).flatten();
    value.ok_or_else(|| ExecutionError::function_error("quantity", "out of range"))
}

impl Programs {
    /// Whether a device of this driver passes all. What is new is paid for from `effort`.
    pub fn pass(
        &mut self,
        expressions: &[String],
        driver: &str,
        device: &Device,
        effort: &Cell<u64>,
    ) -> Result<bool, SelectorError> {
        for text in expressions {
            let verdict =
                self.compiled(text, effort).and_then(|it| it.passes(driver, device, effort));
            if !verdict.map_err(|fault| SelectorError { expression: text.clone(), fault })? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn reads(&mut self, text: &str, effort: &Cell<u64>) -> Reads {
        self.compiled(text, effort).map(|it| it.outline.reads.clone()).unwrap_or_default()
    }

    pub fn retain(&mut self, is_wanted: impl Fn(&String) -> bool) {
        self.0.retain(|text, _| is_wanted(text));
    }

    fn compiled(&mut self, text: &str, effort: &Cell<u64>) -> Result<&mut Program, SelectorFault> {
        if !self.0.contains_key(text) {
            spend(effort, STEPS_TO_COMPILE_A_BYTE * text.len().min(LONGEST_EXPRESSION) as u64)?;
        }
        let program = self.0.entry(text.into()).or_insert_with(|| Program::compile(text));
        program.as_mut().map_err(|fault| fault.clone())
    }
}

fn spend(effort: &Cell<u64>, steps: u64) -> Result<(), SelectorFault> {
    effort.set(effort.get().checked_sub(steps).ok_or(SelectorFault::TooCostly)?);
    #[cfg(test)]
    SPENT.set(SPENT.get() + steps);
    Ok(())
}

/// Runs `work` where neither deep recursion nor a panic can harm the caller.
fn apart<T: Send>(
    work: impl FnOnce() -> Result<T, SelectorFault> + Send,
) -> Result<T, SelectorFault> {
    let outcome = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
        thread.spawn_scoped(scope, work).ok()?.join().ok()
    });
    outcome.unwrap_or_else(|| Err(unsupported("its CEL library fails on it")))
}

impl Program {
    fn compile(text: &str) -> Result<Self, SelectorFault> {
        if text.len() > LONGEST_EXPRESSION {
            return Err(unsupported(format!("it is longer than {LONGEST_EXPRESSION} bytes")));
        }
        apart(|| {
            let parser =
                Parser::new().max_recursion_depth(DEEPEST_NESTING).enable_optional_syntax(true);
            let mut tree = parser
                .parse(text)
                .map_err(|_| unsupported("it is not valid CEL, or is nested too deeply"))?;
            let (outline, patterns) = (Outline::of(&mut tree), Patterns::default());
            Ok(Self { outline, tree, patterns, excess: 0, verdicts: HashMap::new() })
        })
    }

    fn passes(
        &mut self,
        driver: &str,
        device: &Device,
        effort: &Cell<u64>,
    ) -> Result<bool, SelectorFault> {
        self.outline.fault.clone().map_or(Ok(()), Err)?;
        let names = self.outline.reads.names.as_ref();
        let is_read = |key: &String| names.is_none_or(|names| names.contains(split(key).1));
        let attributes =
            Vec::from_iter(device.attributes.iter().flatten().filter(|it| is_read(it.0)));
        let capacity = Vec::from_iter(device.capacity.iter().flatten().filter(|it| is_read(it.0)));
        let seen = serde_json::json!([driver, attributes, capacity]).to_string();
        if let Some(known) = self.verdicts.get(&seen) {
            return known.clone();
        }
        if self.excess > EXCESS_ALLOWED {
            return Err(too_heavy());
        }
        spend(effort, self.outline.weight)?;
        let mut for_patterns = 0;
        let verdict = apart(|| {
            let mut scope = LIBRARY.0.new_inner_scope();
            scope.add_variable_from_value("device", STOCK.device(driver, device, &self.outline));
            let outcome;
            (outcome, for_patterns) = self.patterns.run(|| scope.resolve(&self.tree));
            verdict(outcome.ok_or_else(too_heavy)?)
        });
        self.excess += (self.outline.weight + for_patterns).saturating_sub(ORDINARY_RUN);
        self.verdicts.insert(seen, verdict.clone());
        spend(effort, for_patterns).and(verdict)
    }
}

fn verdict(outcome: Result<Value, ExecutionError>) -> Result<bool, SelectorFault> {
    Err(match outcome {
        Ok(Value::Bool(verdict)) => return Ok(verdict),
        Ok(_) => unsupported("it gives neither true nor false"),
        Err(ExecutionError::NoSuchKey(name)) => SelectorFault::Lacks(name.to_string()),
        Err(ExecutionError::UndeclaredReference(name)) => {
            unsupported(format!("there is no {name:?}"))
        }
        Err(ExecutionError::FunctionError { function, .. }) if function == "quantity" => {
            unsupported("a quantity is malformed, or beyond 64 bits")
        }
        Err(ExecutionError::FunctionError { function, .. }) => {
            unsupported(format!("{function}() does not take what it is given"))
        }
        Err(_) => unsupported("an operator does not take what it is given"),
    })
}

/// An attribute or a capacity, named with or without its domain, as a message shows it.
pub fn shown(device: &Device, name: &str) -> Option<String> {
    fn find<'a, T>(all: &'a Option<BTreeMap<String, T>>, name: &str) -> Option<&'a T> {
        let is_it = |key: &str| key == name || split(key).1 == name;
        all.iter().flatten().find(|(key, _)| is_it(key)).map(|(_, value)| value)
    }
    let name = name.strip_prefix(DRIVER).and_then(|it| it.strip_prefix('/')).unwrap_or(name);
    let Some(DeviceAttribute { bool, int, string, version }) = find(&device.attributes, name)
    else {
        return Some(find(&device.capacity, name)?.value.0.clone());
    };
    let text = string.as_ref().map(|text| format!("{text:?}")).or_else(|| version.clone());
    text.or(int.map(|it| it.to_string())).or(bool.map(|it| it.to_string()))
}

/// Into domain and name.
fn split(key: &str) -> (&str, &str) {
    key.split_once('/').unwrap_or((DRIVER, key))
}

impl Library {
    fn device(&self, driver: &str, device: &Device, outline: &Outline) -> Value {
        let attributes = device.attributes.iter().flatten().filter_map(|(key, attribute)| {
            let DeviceAttribute { bool, int, string, version } = attribute;
            let plain = string.clone().map(Value::from).or(int.map(Value::Int));
            let version = || self.call("semver", version.as_ref()?);
            Some((key, plain.or(bool.map(Value::Bool)).or_else(version)?))
        });
        let capacity = device.capacity.iter().flatten();
        let capacity =
            capacity.filter_map(|(key, it)| Some((key, self.call("quantity", &it.value.0)?)));
        let by_domain = |values: Vec<(&String, Value)>| {
            // A domain that the device does not have reads as empty.
            let mut domains: HashMap<_, HashMap<String, Value>> = outline
                .reads
                .domains
                .iter()
                .map(|domain| (domain.clone(), HashMap::new()))
                .collect();
            for (key, value) in values {
                let (domain, name) = split(key);
                domains.entry(domain.into()).or_default().insert(name.into(), value);
            }
            Value::from(domains)
        };
        Value::from(HashMap::from([
            ("driver", Value::from(driver)),
            ("attributes", by_domain(attributes.collect())),
            ("capacity", by_domain(capacity.collect())),
            ("allowMultipleAllocations", Value::Bool(false)),
        ]))
    }

    /// The library's versions and quantities can be made only by its functions.
    fn call(&self, function: &str, text: &str) -> Option<Value> {
        let text = IdedExpr { id: 0, expr: Expr::Literal(LiteralValue::String(text.into())) };
        let call = CallExpr { func_name: function.into(), target: None, args: vec![text] };
        self.0.resolve(&IdedExpr { id: 0, expr: Expr::Call(call) }).ok()
    }
}

#[cfg(test)]
thread_local! {
    /// Every step that this thread has paid for.
    pub static SPENT: Cell<u64> = const { Cell::new(0) };
}
