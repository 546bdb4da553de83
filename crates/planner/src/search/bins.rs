//! The GPUs of a node as the bins that the search packs.

use std::cmp::Reverse;
use std::rc::Rc;

use super::patterns::{Counts, Patterns};
use super::{Effort, Exhausted};
use crate::layout::Layout;
use crate::node::{Host, Node};

/// A GPU and the roles it can play. Its last role has no parent, and so includes serving nothing.
pub(super) struct Bin {
    pub gpu: usize,
    pub roles: Vec<Role>,
}

/// Going to one whole-GPU need and serving its children, or going to none and serving the other slices.
pub(super) struct Role {
    pub whole: Option<usize>,
    pub columns: Vec<Column>,
    pub patterns: Rc<Patterns>,
}

/// The items that one shape serves on a GPU.
pub(super) struct Column {
    pub shape: usize,
    pub items: Vec<usize>,
    /// The most instances that any pattern has.
    pub most: u8,
}

impl Bin {
    pub fn open_roles(&self, left: &[u8]) -> impl Iterator<Item = &Role> {
        self.roles.iter().filter(|role| role.whole.is_none_or(|item| left[item] > 0))
    }
}

impl Role {
    pub fn items(&self) -> impl Iterator<Item = usize> {
        self.columns.iter().flat_map(|column| &column.items).chain(&self.whole).copied()
    }
}

/// The GPUs that can serve anything: the fullest first, then the least capable.
pub(super) fn bins(node: &Node, effort: &mut Effort) -> Result<Vec<Bin>, Exhausted> {
    let mut known: Vec<(usize, Counts, Rc<Patterns>)> = Vec::new();
    let mut bins = Vec::new();
    for (index, gpu) in node.gpus.iter().enumerate() {
        let wholes = (0..node.admitted.len()).filter(|&need| node.admitted[need].contains(&index));
        let mut roles = Vec::new();
        for parent in wholes.map(Some).chain([None]) {
            effort.spend(node.hosts.len() + 1)?;
            let (mut columns, wanted, serves_all) = columns(node, index, parent);
            let alike = known.iter().find(|(other, counts, _)| {
                let other = &node.gpus[*other];
                (counts, other.room, other.offers(), &other.geometry)
                    == (&wanted, gpu.room, gpu.offers(), &gpu.geometry)
            });
            let patterns = match alike {
                Some((.., patterns)) => patterns.clone(),
                None => {
                    let patterns = Rc::new(Patterns::new(Layout::of(gpu), &wanted, effort)?);
                    known.push((index, wanted, patterns.clone()));
                    patterns
                }
            };
            let is_only_gpu = parent.is_some_and(|need| node.needs.wholes[need].count == 1);
            if is_only_gpu
                && !(serves_all
                    && patterns.maximal().iter().any(|pattern| pattern.counts == wanted))
            {
                continue;
            }
            for column in &mut columns {
                let counts = patterns.maximal().iter().map(|pattern| pattern.counts[column.shape]);
                column.most = counts.max().unwrap_or(0);
            }
            let whole = parent.map(|need| node.hosts.len() + need);
            roles.push(Role { whole, columns, patterns });
        }
        if roles.iter().any(|role| role.items().next().is_some()) {
            bins.push(Bin { gpu: index, roles });
        }
    }
    bins.sort_by_key(|bin| (Reverse(node.gpus[bin.gpu].load), node.gpus[bin.gpu].rank));
    Ok(bins)
}

/// What a GPU could serve of the slices with this parent, how many there are of each shape, and whether that is all.
fn columns(node: &Node, gpu: usize, parent: Option<usize>) -> (Vec<Column>, Counts, bool) {
    let (mut columns, mut wanted, mut serves_all) = (Vec::<Column>::new(), Counts::default(), true);
    for (item, need) in
        node.needs.slices.iter().enumerate().filter(|(_, need)| need.home.parent() == parent)
    {
        let Some(&Host { shape, .. }) = node.hosts[item].iter().find(|host| host.gpu == gpu) else {
            serves_all = false;
            continue;
        };
        wanted[shape] += need.requests.len() as u8;
        match columns.iter_mut().find(|column| column.shape == shape) {
            Some(column) => column.items.push(item),
            None => columns.push(Column { shape, items: vec![item], most: 0 }),
        }
    }
    (columns, wanted, serves_all)
}
