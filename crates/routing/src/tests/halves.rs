//! Stories in which another router runs the other half of a handoff.

use baton_protocol::{Peer, Room, RoomId};

use super::*;

const ROOM: Room = Room { id: RoomId([7; 16]), tokens: 99 };

#[test]
fn an_import_from_elsewhere_is_not_split_again_and_its_room_is_used_once() {
    let (mut story, peer) = (Story::with_workers(&TWO_PAIRS), Peer { id: "far".into(), address: "far:1".into() });
    story.submit(job(100, 1), JobTerms { half: Some(HandoffHalf::Import(ROOM.id, peer.clone())), ..terms() });
    assert_eq!((&story.assignment.route, story.export), (&Route::Import(ROOM, peer.clone()), None));

    let importer = story.main.0;
    assert_eq!(story.end_main(room_failed()), [Seen::Failover(RoomFailed, importer)]);
    assert!(matches!(&story.assignment.route, Route::Import(room, own) if *room != ROOM && *own != peer));
    story.stream(&[(0, 5)]);
}

#[test]
fn an_export_to_elsewhere_names_its_worker_and_ends_with_its_transfer() {
    let mut story = Story::with_workers(&TWO_PAIRS);
    story.submit(job(100, 0), JobTerms { half: Some(HandoffHalf::Export(ROOM.id)), ..terms() });
    let export = story.export.unwrap();
    assert_eq!(story.router.worker_of(story.job).unwrap().id, export.0.0.to_string());
    assert_eq!(story.prefilled(export), [Seen::Prompt]);
    let actions = story.event(export, Event::Ended(Outcome::Done, DraftStats::default()));
    story.assert_ends(&actions, Ending::Done);
}
