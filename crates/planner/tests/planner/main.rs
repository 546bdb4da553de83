//! The planner through its public interface.

mod capacity;
mod explanations;
mod index;
mod inputs;
mod oracle;
mod packing;
mod placement;
mod selectors;

use gpu_dra_planner::{Gpu, Grant, Obstacle, Placement, Planner, Policy, Request, Unfit};

const GIB: u64 = 1 << 30;

fn at(start: u32, size: u32) -> Placement {
    Placement { start, size }
}

fn place(gpus: &[Gpu], requests: &[Request]) -> Result<Vec<Grant>, Unfit> {
    Ok(Planner::new(Policy::Pack).query(requests)?.place(gpus)?.grants)
}

fn cut(gpu: usize, profile: &str, placement: Placement) -> Grant {
    Grant::Slice { gpu, profile: profile.into(), placement }
}

/// What stops one request, if anything does.
fn obstacle(gpus: &[Gpu], request: Request) -> Option<Obstacle> {
    match place(gpus, &[request]).err()? {
        Unfit::Blocked { obstacle, .. } => Some(obstacle),
        other => panic!("a lone request was refused with {other:?}"),
    }
}

/// Places one request on the best node, and marks what it got. Returns the node and its first GPU.
fn allocate(policy: Policy, nodes: &mut [Vec<Gpu>], request: Request) -> Option<(usize, usize)> {
    let planner = Planner::new(policy);
    let (node, plan) =
        planner.query(&[request]).ok()?.best(nodes.iter().map(Vec::as_slice).enumerate())?;
    match &plan.grants[0] {
        Grant::Gpus(gpus) => {
            gpus.iter().for_each(|&gpu| nodes[node][gpu].dedicate("claim"));
            Some((node, gpus[0]))
        }
        Grant::Slice { gpu, profile, placement } => {
            nodes[node][*gpu].occupy(profile, *placement);
            Some((node, *gpu))
        }
    }
}
