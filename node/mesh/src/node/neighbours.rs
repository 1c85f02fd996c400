//! Chooses the nodes that a node dials. It does no I/O.

use libp2p::Multiaddr;
use umbra_ledger::act::CvmRole;
use umbra_ledger::{Cvm, Hash, PublicKey, Team};

/// How many gateways and how many dev nodes a node may try.
const MAX_GATEWAYS: usize = 16;
const MAX_DEV_NODES: usize = 8;
/// How many links a node wants, given that each costs both ends a quote. A gateway wants links to
/// [`MAX_GATEWAYS`] gateways instead.
const GATEWAYS: usize = 4;
const DEV_NODES: usize = 3;
const MAX_ADDRESSES: usize = 16;

#[derive(Debug)]
pub(super) struct Neighbour {
    pub(super) role: CvmRole,
    pub(super) key: PublicKey,
    pub(super) addresses: Vec<Multiaddr>,
}

/// The nodes of each role whose keys are nearest this node's, nearest first.
#[derive(Debug, Default)]
pub(super) struct Neighbours {
    /// The version of the team that this was computed from.
    pub(super) version: Vec<Hash>,
    is_gateway: bool,
    /// Whether this node's CVM is gone, in which case no other node dials it.
    pub(super) is_decommissioned: bool,
    nearest: Vec<Neighbour>,
}

impl Neighbours {
    pub(super) fn of(own: &PublicKey, team: &Team) -> Self {
        let running = team.live_cvms().filter(|cvm| cvm.should_run());
        let mut nodes: Vec<_> = running.filter_map(|cvm| Some((cvm.role, cvm.node()?))).collect();
        let own_roles: Vec<_> = nodes.extract_if(.., |(_, node)| node.key == *own).collect();
        nodes.sort_by_cached_key(|(_, node)| own.distance(&node.key));
        let of = |role, most| nodes.iter().filter(move |it| it.0 == role).take(most);
        let nearest = of(CvmRole::Gateway, MAX_GATEWAYS).chain(of(CvmRole::Dev, MAX_DEV_NODES));
        let nearest = nearest.map(|(role, node)| {
            let addresses = node.addresses.iter().filter_map(|address| address.parse().ok());
            Neighbour {
                role: *role,
                key: node.key,
                addresses: addresses.take(MAX_ADDRESSES).collect(),
            }
        });
        let is_gateway = own_roles.iter().any(|(role, _)| *role == CvmRole::Gateway);
        let is_decommissioned = team.cvm_with(own).is_some_and(Cvm::is_decommissioned);
        Self { version: team.version(), is_gateway, is_decommissioned, nearest: nearest.collect() }
    }

    /// The nearest few nodes, plus one more for each of them that is unreachable.
    pub(super) fn wanted(
        &self,
        is_unreachable: impl Fn(&Neighbour) -> bool,
    ) -> impl Iterator<Item = &Neighbour> {
        let mut gateways = if self.is_gateway { MAX_GATEWAYS } else { GATEWAYS };
        let mut dev_nodes = DEV_NODES;
        self.nearest.iter().filter(move |it| {
            let lacking = if it.role == CvmRole::Gateway { &mut gateways } else { &mut dev_nodes };
            let is_wanted = *lacking > 0;
            *lacking -= usize::from(is_wanted && !is_unreachable(it));
            is_wanted
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn two_hundred_gateways_that_link_to_their_nearest_are_one_mesh_of_three_hops() {
        let keys = Vec::from_iter(
            (0..200).map(|seed| umbra_ledger::SigningKey::from_seed(&[seed; 32]).public()),
        );
        let nearest = |own: &PublicKey| {
            let mut others = Vec::from_iter(keys.iter().filter(|it| *it != own).copied());
            others.sort_by_cached_key(|it| own.distance(it));
            others.into_iter().take(MAX_GATEWAYS)
        };
        let reached = (0..3).fold(BTreeSet::from([keys[0]]), |reached, _| {
            reached.iter().flat_map(nearest).collect()
        });
        assert_eq!(reached.len(), keys.len());
    }

    #[test]
    fn a_dev_node_wants_four_gateways_and_another_for_each_that_is_out_of_reach() {
        let gateway = |at| Neighbour {
            role: CvmRole::Gateway,
            key: PublicKey([at; 32]),
            addresses: Vec::new(),
        };
        let neighbours =
            Neighbours { nearest: (0..16).map(gateway).collect(), ..Neighbours::default() };
        let wanted = |lost: u8| neighbours.wanted(|it| it.key.0[0] < lost).count();
        assert_eq!([0, 1, 5, 16].map(wanted), [4, 5, 9, 16]);
    }

    #[test]
    fn a_node_dials_only_so_many_of_each_role_at_only_so_many_addresses() {
        let mut team = crate::tests::team_with_a_node();
        let model = team.live_cvms().find(|it| it.node().is_some()).unwrap().clone();
        for (count, gateways, dev_nodes) in [(8, 8, 8), (16, 16, 8), (120, 16, 8)] {
            let cvm = |at: u8| {
                let role = [CvmRole::Gateway, CvmRole::Dev][usize::from(at % 2)];
                let mut cvm = Cvm { id: umbra_ledger::CvmId([at; 32]), role, ..model.clone() };
                cvm.nodes[0].key = PublicKey([at; 32]);
                cvm.nodes[0].addresses = vec!["/ip4/127.0.0.1/tcp/1".into(); count.into()];
                (cvm.id, cvm)
            };
            team.cvms = (0..2 * count).map(cvm).collect();
            let nearest = Neighbours::of(&PublicKey([255; 32]), &team).nearest;
            let of = |role| nearest.iter().filter(|it| it.role == role).count();
            assert_eq!([CvmRole::Gateway, CvmRole::Dev].map(of), [gateways, dev_nodes]);
            assert_eq!(nearest[0].addresses.len(), usize::from(count.min(16)));
        }
    }
}
