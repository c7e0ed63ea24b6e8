//! The terminal, for as long as the viewer has it.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyEventKind, KeyModifiers};
use ratatui::crossterm::{cursor, execute};
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::Clear;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGTSTP};
use signal_hook::iterator::Signals;

/// A job that takes longer than this says that it is under way.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub enum Input {
    Key(KeyEvent),
    Redraw,
    Quit,
}

/// The lines for each part of the screen.
type Screen = [(Rect, Vec<Line<'static>>); 3];

pub struct Console {
    terminal: DefaultTerminal,
    /// The keys that were typed during a job.
    typed_ahead: VecDeque<KeyEvent>,
    screen: Screen,
}

impl Console {
    pub fn open() -> io::Result<Self> {
        let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
        let terminal = ratatui::try_init()?;
        // The main thread cannot do this, because crossterm never returns from reading a terminal that has hung up.
        std::thread::spawn(move || signals.forever().next().map(|_| exit()));
        Ok(Self { terminal, typed_ahead: VecDeque::new(), screen: Screen::default() })
    }

    pub fn area(&mut self) -> io::Result<Rect> {
        self.terminal.autoresize()?;
        Ok(self.terminal.get_frame().area())
    }

    pub fn draw(&mut self, screen: Screen, cursor: Option<(u16, u16)>) -> io::Result<()> {
        let drawn = self.terminal.draw(|frame| {
            for (area, lines) in &screen {
                // The window may have shrunk since the lines were made.
                for (row, line) in area.intersection(frame.area()).rows().zip(lines) {
                    frame.render_widget(Clear, row);
                    frame.render_widget(line, row);
                }
            }
            cursor.into_iter().for_each(|cursor| frame.set_cursor_position(cursor));
        });
        let result = drawn.map(drop);
        self.screen = screen;
        result
    }

    /// Returns `None` if nothing comes within `timeout`.
    fn poll(&mut self, timeout: Duration) -> io::Result<Option<Input>> {
        if !event::poll(timeout)? {
            return Ok(None);
        }
        Ok(match event::read()? {
            Event::Key(key) if key.kind == KeyEventKind::Release => None,
            Event::Key(key) => Some(match key.code {
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => Input::Quit,
                KeyCode::Char(letter @ ('z' | 'l')) if key.modifiers == KeyModifiers::CONTROL => {
                    self.start_afresh(letter == 'z')?;
                    Input::Redraw
                }
                // A terminal sends the same for Esc and another key that closely follows it.
                code if key.modifiers.contains(KeyModifiers::ALT) => {
                    self.typed_ahead.push_back(KeyEvent::new(code, key.modifiers - KeyModifiers::ALT));
                    Input::Key(KeyCode::Esc.into())
                }
                _ => Input::Key(key),
            }),
            Event::Resize(..) => Some(Input::Redraw),
            _ => None,
        })
    }

    /// Gives the terminal back and takes it again, after a stop if the viewer `is_suspended`.
    fn start_afresh(&mut self, is_suspended: bool) -> io::Result<()> {
        restore();
        if is_suspended {
            signal_hook::low_level::raise(SIGTSTP)?;
        }
        self.terminal = ratatui::try_init()?;
        Ok(())
    }

    pub fn next_input(&mut self) -> io::Result<Input> {
        loop {
            if let Some(key) = self.typed_ahead.pop_front() {
                return Ok(Input::Key(key));
            }
            if let Some(input) = self.poll(POLL_INTERVAL)? {
                return Ok(input);
            }
        }
    }

    /// Runs a job that may take seconds, and says meanwhile what it is `doing`. Esc sets the flag that the job is given.
    pub fn work<T: Send>(&mut self, doing: &str, job: impl FnOnce(&AtomicBool) -> T + Send) -> io::Result<T> {
        let is_cancelled = &AtomicBool::new(false);
        std::thread::scope(|scope| {
            let (sender, results) = channel();
            scope.spawn(move || sender.send(job(is_cancelled)).is_ok());
            loop {
                match results.recv_timeout(POLL_INTERVAL) {
                    Ok(result) => return Ok(result),
                    Err(RecvTimeoutError::Disconnected) => return Err(io::Error::other("a job has failed")),
                    Err(RecvTimeoutError::Timeout) => {}
                }
                let [title, body, (status, _)] = std::mem::take(&mut self.screen);
                self.draw([title, body, (status, vec![Line::from(format!("{doing}...")).yellow()])], None)?;
                while let Some(input) = self.poll(Duration::ZERO)? {
                    match input {
                        Input::Key(key) if key.code == KeyCode::Esc => is_cancelled.store(true, Ordering::Relaxed),
                        Input::Key(key) => self.typed_ahead.push_back(key),
                        Input::Redraw => {}
                        Input::Quit => exit(),
                    }
                }
            }
        })
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        restore();
    }
}

fn restore() {
    // A terminal that has hung up cannot be restored, and there is nobody left to tell.
    _ = ratatui::try_restore();
    _ = execute!(io::stdout(), cursor::Show);
}

/// Ends the viewer at once. It only reads, so there is no need to wait for a job.
fn exit() -> ! {
    // No other thread can draw while this is held.
    let _output = io::stdout().lock();
    restore();
    std::process::exit(0)
}
