//! A generation that runs on a thread of its own, for asynchronous programs.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_channel::mpsc::{UnboundedReceiver, unbounded};
use futures_core::Stream;
use packrt::{Cancellation, Result};

use super::generation::Generation;
use super::piece::Piece;

#[derive(Debug)]
enum Event {
    Piece(Result<Piece>),
    End(Box<Generation<'static>>),
}

/// The pieces of a reply, as a `Stream` for any executor. Dropping it stops the generation.
#[derive(Debug)]
pub struct PieceStream {
    events: UnboundedReceiver<Event>,
    cancellation: Cancellation,
    ended: Option<Box<Generation<'static>>>,
}

impl Generation<'static> {
    /// Starts to make the reply on another thread, which does not wait for the pieces to be read.
    ///
    /// # Errors
    /// If the system refuses a thread.
    pub fn into_stream(mut self) -> Result<PieceStream> {
        let ((sender, events), cancellation) = (unbounded(), self.cancellation());
        std::thread::Builder::new().name("packrt-reply".into()).spawn(move || {
            self.pieces().try_for_each(|piece| sender.unbounded_send(Event::Piece(piece)).ok())?;
            sender.unbounded_send(Event::End(Box::new(self))).ok()
        })?;
        Ok(PieceStream { events, cancellation, ended: None })
    }
}

impl PieceStream {
    /// The next piece, or `None` after the last.
    pub async fn next_piece(&mut self) -> Option<Result<Piece>> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    /// Once the stream has ended, the generation, with its finish and its tool calls.
    pub fn ended(&self) -> Option<&Generation<'static>> {
        self.ended.as_deref()
    }
}

impl Stream for PieceStream {
    type Item = Result<Piece>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        match ready!(Pin::new(&mut self.events).poll_next(context)) {
            Some(Event::Piece(piece)) => return Poll::Ready(Some(piece)),
            Some(Event::End(generation)) => self.ended = Some(generation),
            None => {}
        }
        Poll::Ready(None)
    }
}

impl Drop for PieceStream {
    fn drop(&mut self) {
        self.cancellation.cancel();
    }
}
