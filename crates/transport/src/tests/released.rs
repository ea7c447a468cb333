//! Transfers between memories that are released and resumed. A NIC that kept its registration would reach the old bytes.

use std::sync::Arc;
use std::sync::mpsc::channel;

use baton_kv::{KvMemory, PageId, PagePart};

use super::node::{LONG, PAGE_BYTES, Path, ids, layout};
use crate::{TransferAgent, TransferCommand, TransferEvent, TransferReport};

pub fn pages_move_again_after_their_memory_was_released(path: Path) {
    let [(from, sender, sent), (to, receiver, received)] = [(); 2].map(|()| {
        let (memory, (report, reports)) = (Arc::new(KvMemory::host(layout(1, 1, PAGE_BYTES), 1).unwrap()), channel());
        let agent = TransferAgent::start(path.config(), memory.clone(), move |it| drop(report.send(it))).unwrap();
        (memory, agent, move || reports.recv_timeout(LONG).unwrap())
    });
    let part = PagePart::whole(PAGE_BYTES);
    let accept = |id| receiver.carry_out(TransferCommand::Accept { pages: ids([0]), transfers: vec![(id, part)] });
    for id in [1, 2] {
        let contents = vec![id as u8; PAGE_BYTES];
        from.write(PageId(0)).unwrap().copy_from(0, &contents).unwrap();
        accept(id);
        let TransferReport::Accepted { ticket, .. } = received() else { panic!("no ticket") };
        assert!(to.release().is_err(), "a page was released while it was offered");
        sender.carry_out(TransferCommand::Open { id, ticket, part });
        sender.carry_out(TransferCommand::Send { id, pages: ids([0]) });
        sender.carry_out(TransferCommand::Commit { id });
        assert!(matches!(sent(), TransferReport::Ended(TransferEvent::Sent { result: Ok(_), .. })));
        assert!(matches!(received(), TransferReport::Ended(TransferEvent::Received { result: Ok(_), .. })));
        assert!(to.read(PageId(0)).unwrap().to_vec().unwrap() == contents);

        from.release().and_then(|()| to.release()).unwrap();
        accept(10 + id);
        assert!(matches!(received(), TransferReport::Ended(TransferEvent::Received { result: Err(_), .. })));
        from.resume().and_then(|()| to.resume()).unwrap();
        assert!(to.read(PageId(0)).unwrap().to_vec().unwrap() == vec![0; PAGE_BYTES]);
    }
}
