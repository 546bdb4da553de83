//! This front door's answers to an advisor. They need no word from the scheduler.

use std::time::Duration;

use gpu_dra_crds::Allocation;

use super::Companion;
use super::cache::{Claim, ClaimState};
use super::demand::Demand;
use super::search::{Search, join};
use super::tell::{Round, bypassed};
use crate::advice::{Advice, moves};
use crate::fleet::{Holding, Lens};
use crate::hosts::PodInfo;
use crate::picture::Picture;
use crate::protocol::Door;
use crate::{Change, Involved, Key, Kind, NodeVerdict, Notice, Placed, Standing};

type Subject<'a> = Option<(&'a Key, &'a PodInfo)>;

impl Advice for Companion {
    fn take(&mut self, change: Change) {
        self.observe(change, Duration::ZERO);
        self.agenda = Default::default();
    }

    fn has_all_lists(&self) -> bool {
        self.is_synced()
    }

    fn overview(&self) -> Picture<'_> {
        self.picture()
    }

    fn pending(&self) -> Vec<(Involved, Notice)> {
        let mut round = Round::default();
        let stuck = |key: &Key| {
            let pod = self.cache.pods.get(key).filter(|pod| !pod.deleting)?;
            let claims = self.claims_of(key, pod)?;
            let demand = self.demand(&claims, Some(pod));
            let is_waiting = !demand.is_empty() && !demand.is_doubtful;
            let notice = self.bad_settings(&claims);
            let notice = notice.or_else(|| {
                is_waiting.then(|| self.verdict(key, pod, &demand, &mut round).err())?
            })?;
            Some((Involved { kind: Kind::Pod, key: key.clone(), uid: pod.uid.clone() }, notice))
        };
        let pending = self.cache.unbound.iter().filter_map(stuck).collect();
        self.sieves.borrow_mut().forget_unused();
        pending
    }

    fn standing(&self, kind: Kind, key: &Key) -> Standing {
        let (demand, pod) = match self.open_demand(kind, key) {
            Ok(open) => open,
            Err(standing) => return standing,
        };
        let search = Search::new(self, &demand, pod);
        let verdict = search.judge(search.all_nodes(), false);
        verdict.map_or_else(|obstacle| Standing::Stuck(obstacle.notice), Standing::Fits)
    }

    fn by_node(&self, kind: Kind, key: &Key) -> Vec<NodeVerdict> {
        let Ok((demand, pod)) = self.open_demand(kind, key) else { return Vec::new() };
        let verdict = |(node, _)| Search::new(self, &demand, pod).verdict_on(node);
        self.fleet.reported().map(verdict).collect()
    }

    fn rehearse(&mut self, kind: Kind, key: &Key) -> Standing {
        let standing = self.standing(kind, key);
        if let Standing::Fits(Placed { node, devices }) = &standing {
            for (entry, allocation) in devices {
                self.pretend(kind, key, entry, node, allocation.clone());
            }
        }
        if let (Standing::Fits(placed) | Standing::Allocated(placed), Kind::Pod) = (&standing, kind)
        {
            self.hosts.seat(key, self.cache.pods.get(key).map(|pod| (placed.node.as_str(), pod)));
        }
        standing
    }
}

impl Companion {
    /// What the subject has yet to get, or where it stands if there is nothing to search for.
    fn open_demand<'a>(
        &'a self,
        kind: Kind,
        key: &'a Key,
    ) -> Result<(Demand, Subject<'a>), Standing> {
        let pod = self.cache.pods.get(key).filter(|_| kind == Kind::Pod);
        let mut claims = Vec::new();
        for (name, claim) in self.entries(kind, key) {
            let claim = claim.ok_or_else(|| Standing::Stuck(Notice::missing_claim(name)))?;
            if claim.deleting && pod.is_none_or(|pod| pod.node.is_none()) {
                return Err(Standing::Stuck(Notice::claim_releasing(name)));
            }
            claims.push((name, claim));
        }
        let (demand, bound) = (self.demand(&claims, pod), pod.and_then(|pod| pod.node.as_deref()));
        if let Some(notice) =
            self.bad_settings(&claims).or_else(|| bypassed(bound?, &claims, &demand))
        {
            return Err(Standing::Stuck(notice));
        }
        if !demand.is_empty() && bound.is_none() {
            return Ok((demand, pod.map(|pod| (key, pod))));
        }
        let held =
            claims.iter().filter_map(|(name, it)| Some((name.to_string(), it.devices.clone()?)));
        let placed = |node| Standing::Allocated(Placed { node, devices: held.collect() });
        Err(demand.pinned.map_or(Standing::NotOurs, placed))
    }

    fn entries<'a>(&'a self, kind: Kind, key: &'a Key) -> Vec<(&'a str, Option<&'a Claim>)> {
        match (kind, self.cache.pods.get(key)) {
            (Kind::Pod, pod) => pod.map(|pod| self.cache.entries_of(key, pod)).unwrap_or_default(),
            _ => vec![(&key.name, self.cache.claim_named(key))],
        }
    }

    /// Counts the devices as held by the subject's claim `entry`, or by one for its plain requests.
    fn pretend(&mut self, kind: Kind, key: &Key, entry: &str, node: &str, devices: Allocation) {
        let named = self.entries(kind, key).into_iter().find(|(name, _)| *name == entry);
        let uid = named.and_then(|(_, claim)| Some(claim?.uid.clone()));
        let uid = uid.unwrap_or_else(|| format!("limits/{key}"));
        let claim = self.cache.claims.entry(uid.clone()).or_insert_with(|| {
            self.cache.plain_claims.set(key, &uid, true);
            Claim {
                key: Key::default(),
                uid: uid.clone(),
                version: 0,
                created: 0,
                owning_pod: self.cache.pods.get(key).map(|pod| pod.uid.clone()),
                plain_for: Some(key.clone()),
                deleting: false,
                spec: Default::default(),
                state: ClaimState::Unallocated,
                devices: None,
            }
        });
        claim.state = ClaimState::Rehearsed(node.into());
        let all = claim.devices.get_or_insert_default();
        join(all, devices);
        let holding = Holding { allocation: all.clone(), created: claim.created };
        self.fleet.hold(&uid, Some((node, holding)));
    }
}

impl<'a> Search<'a> {
    fn verdict_on(&self, node: &'a str) -> NodeVerdict {
        let outcome = if self.is_allowed_on(node) {
            self.judge([node].into_iter(), true).map_err(|obstacle| obstacle.notice)
        } else {
            let message = "ruled out by a node selector or affinity, a taint, or a claim that is \
                           allocated elsewhere";
            Err(Notice::new("NodeUnsuitable", message))
        };
        let is_fragmented = outcome.as_ref().is_err_and(|notice| notice.reason == "Fragmented");
        let pods_to_move = if is_fragmented { self.fewest_to_move(node) } else { Vec::new() };
        NodeVerdict { node: node.into(), outcome, pods_to_move }
    }

    fn fewest_to_move(&self, node: &'a str) -> Vec<Key> {
        let Some(site) = self.sites(&[node]).ok().and_then(|mut it| it.pop()) else {
            return Vec::new();
        };
        let cache = &self.companion.cache;
        let users_of = |uid: &str| {
            let users = cache.claims.get(uid).into_iter().flat_map(|claim| cache.users(claim));
            users.filter(|key| cache.pods.get(key).is_some_and(|pod| !pod.deleting)).collect()
        };
        let is_one_device = matches!(self.demand.asks.as_slice(),
            [ask] if ask.choices.iter().all(|choice| choice.count == Some(1)));
        let own = self.pod.map(|(key, _)| key);
        moves::fewest_to_move(site.node, own, is_one_device, users_of, |is_gone| {
            let gpus = site.node.picture(Lens { is_gone, ..Lens::default() });
            // Each try has the effort of a whole search.
            Search::new(self.companion, self.demand, self.pod)
                .place(&site, &site.as_published(gpus.into()))
                .is_some()
        })
    }
}
