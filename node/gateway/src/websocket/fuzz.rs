//! What the fuzzers need of the WebSocket relay's insides.

use tokio::io::AsyncRead;

use super::frame::Reader;

/// The frames of a stream up to its end or its first fault, as they would be passed on.
pub async fn websocket_frames(
    from: impl AsyncRead + Unpin,
    (masked_in, masked_out): (bool, bool),
) -> Vec<Vec<u8>> {
    let mut reader = Reader::new(from, masked_in);
    let mut frames = Vec::new();
    while let Ok(Some(announced)) = reader.next().await
        && let Ok(frame) = reader.read(announced).await
    {
        let mut written = Vec::new();
        frame.write(&mut written, masked_out).await.expect("a Vec takes any write");
        frames.push(written);
    }
    frames
}
