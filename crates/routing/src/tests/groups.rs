//! Stories about groups whose ranks are workers of their own.

use baton_protocol::GroupRank;

use super::*;

const RANKS: u32 = 4;

fn join_rank(story: &mut Story, group: &str, rank: u32) -> WorkerId {
    let info = WorkerInfo {
        id: story.router.fleet().workers().last().map_or(0, |worker| worker.id().0 + 1).to_string(),
        model: ModelInfo { max_length: 8192, ..ModelInfo::default() },
        kv_tokens: 65_536,
        max_running: 16,
        group: Some(GroupRank { id: group.into(), rank, ranks: RANKS }),
        ..WorkerInfo::default()
    };
    story.router.add_worker(&info, Load { role: Role::Both, cost: COST, ..Load::default() }, [0; 32])
}

fn join_group(story: &mut Story, group: &str) -> Vec<WorkerId> {
    (0..RANKS).map(|rank| join_rank(story, group, rank)).collect()
}

#[test]
fn a_stream_whose_rank_is_lost_goes_to_no_other_rank_of_that_group() {
    let mut story = Story::with_workers(&[]);
    let old = join_group(&mut story, "old");
    story.submit(job(100, 1), terms());
    story.stream(&[(0, 5)]);
    let first = story.main;
    assert!(old.contains(&first.0));

    assert_eq!(story.lose(first.0), [Seen::Failover(WorkerLost, first.0)]);
    let mut new: Vec<_> = (1..RANKS).map(|rank| join_rank(&mut story, "new", rank)).collect();
    assert_eq!((story.tick(100), story.main), (vec![], first), "neither group has all its ranks");

    new.push(join_rank(&mut story, "new", 0));
    assert_eq!(story.tick(200), []);
    assert!(new.contains(&story.main.0));
    assert_eq!(story.choices(), [(0, vec![5])]);
}

#[test]
fn a_stream_moves_to_another_rank_from_a_cordoned_one_but_not_from_one_that_stops() {
    for cordoned in [true, false] {
        let mut story = Story::with_workers(&[]);
        join_group(&mut story, "only");
        story.submit(job(100, 1), terms());
        story.stream(&[(0, 5)]);
        let first = story.main;
        story.change_load(first.0, |load| (load.draining, load.cordoned) = (true, cordoned));
        assert_eq!(story.tick(100), Vec::from_iter(cordoned.then_some(Seen::Cancel(first))));
    }
}

#[test]
fn a_group_takes_jobs_again_once_a_broken_connection_is_back() {
    let mut story = Story::with_workers(&[]);
    let ranks = join_group(&mut story, "only");
    let ready = |story: &Story| story.router.fleet().workers().iter().filter(|worker| worker.is_ready()).count();
    assert_eq!(ready(&story), 4);
    story.lose(ranks[2]);
    assert_eq!(ready(&story), 0);
    join_rank(&mut story, "only", 2);
    assert_eq!(ready(&story), 4);
}

#[test]
fn a_rank_that_has_timed_its_waits_for_the_others_still_gets_its_share() {
    let mut story = Story::with_workers(&[]);
    let ranks = join_group(&mut story, "only");
    story.change_load(ranks[1], |load| (load.cost.step, load.cost.token) = (9.0 * COST.step, 9.0 * COST.token));
    let mut chosen = Vec::from_iter((0..RANKS).map(|number| {
        story.submit(Job { prompt: vec![number; 100].into(), ..job(100, 0) }, terms());
        story.main.0
    }));
    chosen.sort_unstable();
    assert_eq!(chosen, ranks);
}
