//! One contract, run on every path. The tests under `verbs` need an RDMA device: see `tests/softroce`.
//!
//! These are unit tests because they forge tickets and frames, and choose UCX's medium, none of which the crate
//! exports.

mod contract;
mod device;
mod faults;
mod fuzz;
mod node;
mod parts;
mod process;
mod ranks;
mod released;
mod rogue;
mod slow;
mod startup;
mod workers;

use node::Path;

macro_rules! on_every_path {
    ($($module:ident::$test:ident,)*) => {
        on_every_path!(@path tcp, Tcp, cfg(test); $($module::$test,)*);
        on_every_path!(@path shared_memory, SharedMemory, cfg(test); $($module::$test,)*);
        on_every_path!(@path ucx_tcp, UcxTcp, cfg(test); $($module::$test,)*);
        on_every_path!(@path verbs, Verbs, ignore = "needs an RDMA device"; $($module::$test,)*);
    };
    (@path $name:ident, $path:ident, $attribute:meta; $($module:ident::$test:ident,)*) => {
        mod $name {
            $(
                #[test]
                #[$attribute]
                fn $test() {
                    super::$module::$test(super::Path::$path);
                }
            )*
        }
    };
}

on_every_path! {
    contract::scattered_pages_arrive_in_their_slots_and_nowhere_else,
    contract::a_commit_may_cover_some_slots_or_none,
    contract::pages_of_any_size_arrive,
    contract::many_transfers_cross_in_both_directions,
    contract::a_cancel_on_either_side_ends_both_and_spares_the_link,
    contract::cancels_at_random_moments_give_one_event_each,
    contract::a_ticket_works_once_and_only_with_its_secret,
    contract::a_callers_mistake_is_an_error,
    contract::a_page_is_never_written_while_another_transfer_has_it,
    contract::waiting_for_the_caller_is_not_silence,
    contract::a_receiver_restarted_on_its_port_is_a_new_peer,
    contract::dropping_a_transport_ends_its_transfers,
    contract::ipv6_works,
    faults::a_late_write_lands_nowhere,
    faults::a_dropped_piece_is_an_error,
    faults::a_doubled_piece_is_an_error,
    faults::an_early_commit_is_an_error,
    faults::a_wrong_checksum_is_an_error,
    faults::a_slot_that_was_not_offered_is_refused,
    parts::parts_of_pages_move_between_hosts_and_devices,
    parts::a_cancelled_part_spares_the_others_and_the_link,
    process::a_frozen_sender_thaws_after_its_slots_were_reused,
    process::a_killed_sender_fails_its_transfer_alone,
    process::a_killed_receiver_fails_its_transfer,
    process::a_frozen_receiver_holds_no_page_for_long,
    process::an_idle_link_sleeps_and_listens_only_where_told,
    released::pages_move_again_after_their_memory_was_released,
}
