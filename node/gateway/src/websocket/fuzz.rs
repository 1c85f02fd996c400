//! The WebSocket relay's entry point for the fuzzers.

use tokio::io::AsyncRead;

use super::frame::Reader;

/// The frames of a stream as they would be forwarded, up to its end or its first error.
pub async fn websocket_frames(
    from: impl AsyncRead + Unpin,
    masked_in: bool,
    masked_out: bool,
) -> Vec<Vec<u8>> {
    let mut reader = Reader::new(from, masked_in);
    let mut frames = Vec::new();
    while let Ok(Some(header)) = reader.next().await
        && let Ok(frame) = reader.read(header).await
    {
        let mut written = Vec::new();
        frame.write(&mut written, masked_out).await.expect("a Vec takes any write");
        frames.push(written);
    }
    frames
}
