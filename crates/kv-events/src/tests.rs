use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use crate::*;

fn decode(batch: impl Serialize) -> Vec<BlockEvent> {
    EventBatch::decode(&rmp_serde::to_vec_named(&batch).unwrap()).unwrap().events
}

#[test]
fn reads_each_spelling_of_an_event() {
    #[derive(Serialize)]
    struct Signed {
        r#type: &'static str,
        block_hashes: [i64; 2],
        a_later_field: bool,
    }
    let signed = |r#type| Signed { r#type, block_hashes: [-2, 5], a_later_field: true };
    let removed = RemovedBlocks { block_hashes: vec![BlockHash(u64::MAX - 1), BlockHash(5)], ..Default::default() };
    let events = decode((1.5, [signed("BlockRemoved"), signed("BlockMoved"), signed("AllBlocksCleared")], 0));
    assert_eq!(events, [BlockEvent::BlockRemoved(removed), BlockEvent::Unknown, BlockEvent::AllBlocksCleared]);

    let keys = [("salt", ("image", 3))];
    let array = ("BlockStored", [u64::MAX], 7, [1, 2], 2, (), "GPU", (), keys);
    let stored = StoredBlocks {
        block_hashes: vec![BlockHash(u64::MAX)],
        parent_block_hash: Some(BlockHash(7)),
        token_ids: vec![1, 2],
        block_size: 2,
        medium: Some("GPU".into()),
        extra_keys: Some(vec![Some(vec![ExtraKey::Text("salt".into()), ExtraKey::Other(())])]),
        ..Default::default()
    };
    let expected = [BlockEvent::BlockStored(stored), BlockEvent::AllBlocksCleared];
    assert_eq!(decode((1.5, (array, ("AllBlocksCleared",)))), expected);

    let batch = EventBatch { time: 1.5, events: expected.into(), dp_rank: Some(0) };
    assert_eq!(EventBatch::decode(&batch.encode()), Ok(batch));
    assert_eq!(rmp_serde::from_slice::<BlockHash>(&[0xc4, 9, 1, 0, 0, 0, 0, 0, 0, 1, 2]).unwrap(), BlockHash(258));
    assert!(EventBatch::decode(&[0xdd, 0xff, 0xff, 0xff, 0xff]).is_err());
}

#[test]
fn endpoints_read_as_they_are_written() {
    for text in ["tcp://*:5557", "tcp://[::1]:1", "tcp://events.svc:5557"] {
        assert_eq!(text.parse::<ZmqEndpoint>().unwrap().to_string(), text);
    }
    for text in ["ipc:///events", "tcp://host", "tcp://:1", "tcp://host:70000", "host:1"] {
        assert!(text.parse::<ZmqEndpoint>().unwrap_err().contains(text));
    }
}

async fn publisher(buffer_steps: usize) -> EventPublisher {
    let endpoint: ZmqEndpoint = "tcp://127.0.0.1:0".parse().unwrap();
    let replay_endpoint = Some(endpoint.clone());
    let settings = PublisherSettings { endpoint, binds: true, replay_endpoint, topic: "kv@a".into(), buffer_steps };
    EventPublisher::start(settings).await.unwrap()
}

fn batch(number: u32) -> EventBatch {
    EventBatch { time: number.into(), events: vec![BlockEvent::AllBlocksCleared], dp_rank: None }
}

#[tokio::test]
async fn a_follower_gets_what_is_kept_then_what_is_new_and_hears_of_losses() {
    let publisher = publisher(3).await;
    (0..2).for_each(|number| publisher.publish(&batch(number)));
    let PublisherSettings { endpoint, replay_endpoint, .. } = publisher.settings().clone();
    let source = EventSource { endpoint, replay_endpoint, topic: "kv@".into() };
    let (sender, mut taken) = mpsc::channel(64);
    tokio::spawn(async move { follow(&source, |item| sender.try_send(item).unwrap()).await });
    let mut next = async || taken.recv().await.unwrap();

    assert_eq!(next().await, Followed::Connected);
    for number in 0..3 {
        assert_eq!(next().await, Followed::Batch(batch(number)));
        if number == 1 {
            publisher.publish(&batch(2));
        }
    }
    (3..8).for_each(|number| publisher.publish(&batch(number)));
    assert_eq!(next().await, Followed::Lost("batches 3 to 4 were missed".into()));
    for number in 5..8 {
        assert_eq!(next().await, Followed::Batch(batch(number)));
    }
    publisher.publish_encoded(b"not msgpack".into());
    assert!(matches!(next().await, Followed::Lost(reason) if reason.contains("cannot be read")));
    drop(publisher);
    assert!(matches!(next().await, Followed::Disconnected(_)));
}

#[tokio::test]
async fn a_peer_that_announces_a_huge_frame_is_dropped() {
    let publisher = publisher(3).await;
    let mut bytes = [0; 64].to_vec();
    bytes[0] = 0xff;
    bytes[9..16].copy_from_slice(b"\x7f\x03\x00NULL");
    bytes.extend(b"\x04\x19\x05READY\x0bSocket-Type\x00\x00\x00\x03SUB");
    bytes.extend([2, 0, 0, 1, 0, 0, 0, 0, 0]);
    let mut stream = TcpStream::connect(publisher.settings().endpoint.address()).await.unwrap();
    stream.write_all(&bytes).await.unwrap();
    let mut greeting = Vec::new();
    stream.read_to_end(&mut greeting).await.unwrap();
    assert!(greeting.starts_with(&[0xff]));
}
