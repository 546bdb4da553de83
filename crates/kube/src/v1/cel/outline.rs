//! What can be told of an expression without running it.

use std::collections::BTreeSet;

use gpu_dra_engine::matcher::{Reads, SelectorFault};
use kube_cel::cel::IdedExpr;
use kube_cel::cel::common::ast::operators::{EQUALS, INDEX, LOGICAL_AND, OPT_INDEX, OPT_SELECT};
use kube_cel::cel::common::ast::{
    CallExpr, ComprehensionExpr, EntryExpr, Expr, ListExpr, LiteralValue,
};

const DEEPEST: usize = 100;
const HEAVIEST: u64 = 50_000;
/// The API's limit on a device's attributes and capacities.
const MOST_ATTRIBUTES: u64 = 32;
/// The cost of a thread, and of making the device's value.
const STEPS_TO_START: u64 = 130;

/// Those whose work and result grow no faster than their arguments, or that count their own work.
const FUNCTIONS: &str = "add asApproximateFloat asInteger charAt compareTo contains double endsWith \
    find hasValue indexOf int isGreaterThan isInteger isLessThan isQuantity isSemver lastIndexOf \
    lowerAscii major matches max min minor or orValue patch quantity semver sign size startsWith \
    string sub substring trim uint upperAscii value";

#[derive(Default)]
pub struct Outline {
    /// A bound on the work of one run, in steps of about a microsecond.
    pub weight: u64,
    /// Why it must not be run.
    pub fault: Option<SelectorFault>,
    pub reads: Reads,
}

pub fn unsupported(why: impl Into<String>) -> SelectorFault {
    SelectorFault::Unsupported(why.into())
}

pub fn too_heavy() -> SelectorFault {
    unsupported("it takes too much work")
}

impl Outline {
    /// Also rewrites what the library lacks into what it has.
    pub(super) fn of(tree: &mut IdedExpr) -> Self {
        let mut outline = Self::default();
        outline.reads.names = Some(BTreeSet::new());
        match outline.weigh(tree, &mut Vec::new(), 0) {
            Ok(weight) => outline.weight = STEPS_TO_START + weight,
            Err(fault) => outline.fault = Some(fault),
        }
        outline.note_required(tree);
        outline
    }

    /// A bound on both the work and the size of the result. `scope` has that of each variable.
    fn weigh(
        &mut self,
        tree: &mut IdedExpr,
        scope: &mut Vec<(String, u64)>,
        depth: usize,
    ) -> Result<u64, SelectorFault> {
        if depth > DEEPEST {
            return Err(unsupported("it is nested too deeply"));
        }
        rewrite(&mut tree.expr);
        let (own, parts): (u64, Vec<&mut IdedExpr>) = match &mut tree.expr {
            Expr::Literal(LiteralValue::String(text)) => {
                self.note_name(text.inner());
                (1 + text.inner().len() as u64 / 64, Vec::new())
            }
            Expr::Literal(LiteralValue::Bytes(_)) | Expr::Struct(_) | Expr::Unspecified => {
                return Err(unsupported("it has bytes or a message"));
            }
            Expr::Literal(_) => (1, Vec::new()),
            Expr::Ident(name) => {
                (scope.iter().rfind(|(own, _)| own == name).map_or(1, |(_, it)| *it), Vec::new())
            }
            Expr::Select(select) => {
                self.note_name(&select.field);
                (1, vec![&mut *select.operand])
            }
            Expr::List(list) => (1, list.elements.iter_mut().collect()),
            Expr::Map(map) => {
                let parts = map.entries.iter_mut().flat_map(|entry| match &mut entry.expr {
                    EntryExpr::MapEntry(it) => vec![&mut it.key, &mut it.value],
                    EntryExpr::StructField(it) => vec![&mut it.value],
                });
                (1, parts.collect())
            }
            Expr::Call(call) => {
                self.note_call(call)?;
                (1, call.target.as_deref_mut().into_iter().chain(&mut call.args).collect())
            }
            Expr::Comprehension(it) => (self.weigh_loop(it, scope, depth + 1)?, Vec::new()),
        };
        let mut weight = own;
        for part in parts {
            weight += self.weigh(part, scope, depth + 1)?;
        }
        if weight > HEAVIEST { Err(too_heavy()) } else { Ok(weight) }
    }

    fn note_call(&mut self, call: &CallExpr) -> Result<(), SelectorFault> {
        let (name, last) = (call.func_name.as_str(), call.args.last().and_then(text));
        match (name, last) {
            (INDEX | OPT_INDEX, Some(key)) if is_by_domain(&call.args[0]) => {
                self.reads.domains.insert(key.into());
            }
            // The size of one attribute tells nothing of the others.
            ("size", _)
                if call.target.as_deref().or(call.args.first()).is_some_and(is_attribute) => {}
            (INDEX | OPT_INDEX, None) | ("size", _) => self.reads.names = None,
            _ if name.starts_with(['_', '!', '-', '@']) => {}
            _ if FUNCTIONS.split(' ').any(|known| known == name) => {}
            _ => return Err(unsupported(format!("it does not know the function {name:?}"))),
        }
        Ok(())
    }

    fn weigh_loop(
        &mut self,
        it: &mut ComprehensionExpr,
        scope: &mut Vec<(String, u64)>,
        depth: usize,
    ) -> Result<u64, SelectorFault> {
        let range = self.weigh(&mut it.iter_range, scope, depth)?;
        let start = self.weigh(&mut it.accu_init, scope, depth)?;
        let (turns, item) = match &it.iter_range.expr {
            // Each of the others weighs at least 1.
            Expr::List(list) => (list.elements.len() as u64, range - list.elements.len() as u64),
            _ => {
                self.reads.names = None;
                (range.max(MOST_ATTRIBUTES), range)
            }
        };
        scope.extend([(it.iter_var.clone(), item), (it.accu_var.clone(), start)]);
        let turn = self.weigh(&mut it.loop_cond, scope, depth)?
            + self.weigh(&mut it.loop_step, scope, depth)?;
        let result = self.weigh(&mut it.result, scope, depth)?;
        scope.truncate(scope.len() - 2);
        // `map` and `filter` copy their list so far at each turn.
        let copies = if matches!(it.accu_init.expr, Expr::List(_)) { turns * turns } else { 0 };
        Ok(range + start + turns * turn + copies + result)
    }

    fn note_name(&mut self, name: &str) {
        // A long list of UUIDs names no attribute.
        if name.len() <= 32 && name.chars().all(|c| c.is_ascii_alphanumeric()) {
            self.reads.names.iter_mut().for_each(|names| _ = names.insert(name.into()));
        }
    }

    fn note_required(&mut self, tree: &IdedExpr) {
        match &tree.expr {
            Expr::Call(call) if call.func_name == LOGICAL_AND => {
                call.args.iter().for_each(|term| self.note_required(term))
            }
            Expr::Call(CallExpr { func_name, args, .. }) if func_name == EQUALS => {
                let [left, right] = args.as_slice() else { return };
                let pair = field(left).zip(text(right)).or(field(right).zip(text(left)));
                self.reads.required.extend(pair.map(|(name, value)| (name.into(), value.into())));
            }
            Expr::Comprehension(it) => self.note_required(&it.result),
            _ => {}
        }
    }
}

fn rewrite(expr: &mut Expr) {
    let Expr::Call(CallExpr { func_name, target, args }) = expr else { return };
    let is_cel =
        target.as_ref().is_some_and(|it| matches!(&it.expr, Expr::Ident(it) if it == "cel"));
    match args.as_mut_slice() {
        // The library's `.?` fails on an absent field, and its `[?]` does not.
        _ if func_name == OPT_SELECT => *func_name = OPT_INDEX.into(),
        // `cel.bind` is a loop without turns.
        [IdedExpr { expr: Expr::Ident(name), .. }, value, body]
            if is_cel && func_name == "bind" =>
        {
            let node = |expr| IdedExpr { id: 0, expr };
            *expr = Expr::Comprehension(Box::new(ComprehensionExpr {
                iter_range: node(Expr::List(ListExpr::default())),
                iter_var: "#unused".into(),
                iter_var2: None,
                accu_var: std::mem::take(name),
                accu_init: std::mem::take(value),
                loop_cond: node(Expr::Literal(LiteralValue::Null)),
                loop_step: node(Expr::Literal(LiteralValue::Null)),
                result: std::mem::take(body),
            }));
        }
        _ => {}
    }
}

fn text(tree: &IdedExpr) -> Option<&str> {
    match &tree.expr {
        Expr::Literal(LiteralValue::String(text)) => Some(text.inner()),
        _ => None,
    }
}

/// The `name` in `x.name` or `x['name']`.
fn field(tree: &IdedExpr) -> Option<&str> {
    match &tree.expr {
        Expr::Select(select) if !select.test => Some(&select.field),
        Expr::Call(call) if call.func_name == INDEX => text(call.args.last()?),
        _ => None,
    }
}

fn is_by_domain(tree: &IdedExpr) -> bool {
    matches!(field(tree), Some("attributes" | "capacity"))
}

/// As in `device.attributes['domain'].name`.
fn is_attribute(tree: &IdedExpr) -> bool {
    let Expr::Select(select) = &tree.expr else { return false };
    matches!(&select.operand.expr, Expr::Call(it) if it.func_name == INDEX && is_by_domain(&it.args[0]))
}
