//! `tensalloc plan`, as a user runs it.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;
use tensalloc::plan::{Buffer, Problem};

const CSV: &str = "id,lower,upper,size\nx,0,2,4096\ny,1,3,1024\nz,2,4,4096\n";
const PLAN: &str = "id,lower,upper,size,offset\nx,0,2,4096,1024\ny,1,3,1024,0\nz,2,4,4096,1024\n";

/// A folder with an input in it.
struct Job {
    folder: TempDir,
    name: &'static str,
}

impl Job {
    fn new(name: &'static str, input: impl AsRef<[u8]>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(name), input).unwrap();
        Self { folder, name }
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tensalloc"));
        command.current_dir(&self.folder).args(["plan", self.name]).args(args);
        command
    }

    fn run(&self, args: &[&str]) -> Output {
        self.command(args).output().unwrap()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }
}

#[track_caller]
fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_fails(output: Output, expected: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(message.contains(expected), "{message:?} should contain {expected:?}");
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
}

/// Buffers that no search finishes with.
fn hard_csv(count: u64) -> String {
    let mut rng = fastrand::Rng::with_seed(0);
    let row = |id| format!("{id},{id},{},{}\n", id + rng.u64(1..200), rng.u64(1..1 << 20));
    (0..count).map(row).fold("id,lower,upper,size\n".into(), |text, row| text + &row)
}

/// The total of a written plan, by the library's checker.
fn checked_total(plan: &str) -> u64 {
    let row = |line: &str| {
        let cells: Vec<u64> = line.split(',').map(|cell| cell.parse().unwrap()).collect();
        (Buffer::new(cells[1]..cells[2], cells[3]), cells[4])
    };
    let (buffers, offsets) = plan.lines().skip(1).map(row).unzip();
    Problem::new(buffers).unwrap().check(offsets).unwrap().total()
}

#[test]
fn a_csv_gets_an_offset_column() {
    let job = Job::new("in.csv", CSV);
    let summary = stdout(job.run(&["--output", "plan.csv"]));
    assert!(summary.contains("total        5.00 KiB (5120 bytes), 1.0000x the bound"), "{summary}");
    assert_eq!(job.read("plan.csv"), PLAN);
    assert!(stdout(job.run(&[])).ends_with("not saved: give --output PLAN.csv\n"));
    assert_eq!(fs::read_dir(&job.folder).unwrap().count(), 2);

    let mut piped = Command::new(env!("CARGO_BIN_EXE_tensalloc"));
    piped.args(["plan", "-", "-o", "-"]);
    piped.stdin(fs::File::open(job.folder.path().join("plan.csv")).unwrap());
    let output = piped.output().unwrap();
    assert!(output.stderr.starts_with(b"warning: standard input: its offsets are not kept"));
    assert_eq!(stdout(output), PLAN);
}

#[test]
fn a_csv_as_spreadsheets_save_it_gives_the_same_plan() {
    for text in [
        format!("\u{feff}{}", CSV.replace('\n', "\r\n").replace(',', ";")),
        format!("sep=;\n{}", CSV.replace(',', ";")),
        format!(";;;\n\n{}", CSV.replace('\n', "\n;;;\n \n").replace(',', ";")),
        CSV.replace('\n', "\r"),
        format!("Buffers of the model\n\n# Exported: May 5, 2019\n{}", CSV.replace(',', ";")),
        format!(",Lifetime,,Bytes\n{CSV}"),
        CSV.replace("4096", "4.096000000000000000e+03").replace(",0,", ",0E+00,"),
        CSV.replace(',', ";").replace("1024", "1,024E+03"),
        CSV.replace(',', "\t"),
        CSV.replace(',', " , ").trim_end().into(),
        CSV.replace('\n', ",,\n").replace("4096", "4096.00"),
        "Size,ID,\"Upper\",LOWER\n4096,x,2,0\n\"1024\",\"y\",3,1\n4096,z,4,\"2\"\n".into(),
    ] {
        assert_eq!(stdout(Job::new("in", &text).run(&["-o", "-"])), PLAN, "{text:?}");
    }
}

#[test]
fn a_column_of_notes_is_passed_over_with_a_warning() {
    let text =
        "id,Remarks,lower,upper,size\nx,\"input, f32\",0,2,4096\ny,,1,3,1024\nz,ok,2,4,4096\n";
    let output = Job::new("in", text).run(&["-o", "-"]);
    assert!(output.stderr.starts_with(b"warning: in: column \"Remarks\" is taken for notes"));
    assert_eq!(stdout(output), PLAN);
}

#[test]
fn ids_and_alignments_are_kept() {
    let job = Job::new("in", b"id;lower;upper;size;alignment\ncaf\xe9, 1;0;2;3;\nb;1;2;1;8\n");
    stdout(job.run(&["-o", "plan.csv"]));
    let plan = b"id,lower,upper,size,alignment,offset\n\"caf\xe9, 1\",0,2,3,1,1\nb,1,2,1,8,0\n";
    assert_eq!(fs::read(job.folder.path().join("plan.csv")).unwrap(), plan);
}

#[test]
fn a_bad_row_gets_its_line_and_cause() {
    let long = format!("w,0,1,{}", "1".repeat(2 << 20));
    for (row, cause) in [
        ("w,0,1", "size is missing"),
        (",0,1,5", "id is missing"),
        ("w,0,1,1,024", "\"024\" is in column 5, which has no name"),
        ("w,0,1,1.000", "size is \"1.000\": write a whole number"),
        ("w,0,1,1.07E+09", "size is \"1.07E+09\": this form can drop digits"),
        ("w,0,1,1.0245E+03", "size is \"1.0245E+03\""),
        ("w,0,1,1.000E-03", "size is \"1.000E-03\""),
        ("w,-1,1,5", "lower is \"-1\": it cannot be negative"),
        ("w,1,1,5", "buffer \"w\": upper must be above lower"),
        ("x,0,1,5", "id \"x\" is already on line 2"),
        ("w,0,1,18446744073709551616", "size overflows"),
        ("w,0,1,9223372036854775808", "buffer \"w\": its size or alignment overflows"),
        ("w,3,4,9223372036854775807", "buffer \"w\": with it the total overflows"),
        ("\"w,0,1,5", "a quote is not closed"),
        (&long, "the line is over"),
    ] {
        for end in ["\n", "\r\n", "\r"] {
            let text = format!("{CSV}\n\n{row}\nlast,0,1,1\n").replace('\n', end);
            assert_fails(Job::new("in", text).run(&[]), &format!("error: in: line 7: {cause}"));
        }
    }
}

#[test]
fn open_quote_is_refused_however_the_file_ends() {
    for row in ["\"w\nv\",0,1,5", "w,0,1,\"5"] {
        for end in ["", "\n", "\r\n", "\r"] {
            let job = Job::new("in", format!("{CSV}\n\n{row}{end}"));
            assert_fails(job.run(&[]), "error: in: line 7: a quote is not closed");
        }
    }
}

#[test]
fn a_bad_header_gets_its_line_and_cause() {
    for (text, cause) in [
        (&b""[..], "line 1: no rows"),
        (b"\nid,lower,size\n", "line 2: no column upper"),
        (b"id,lower,upper,size,aligment\n", "line 1: unknown column \"aligment\""),
        (
            b"id,lower,upper,size,align\nx,0,1,8,\ny,0,1,8,64 B\n",
            "line 1: unknown column \"align\"",
        ),
        // Sorting has put the header below a buffer.
        (b"a,0,2,4096\nid,lower,upper,size\nx,0,2,8\n", "line 1: unknown column \"a\""),
        (b"id,lower,upper,size,SIZE\n", "line 1: two columns are \"SIZE\""),
        (b"x,0,2,4096\n", "line 1: unknown column \"x\": the first row must name id"),
        (b"\xff\xfei\0d\0,\0", "line 1: this is UTF-16"),
    ] {
        assert_fails(Job::new("in.csv", text).run(&[]), cause);
    }
}

#[test]
fn a_row_of_totals_is_not_taken_for_a_buffer() {
    let with = |row| Job::new("in", format!("{CSV}{row}\n")).run(&[]);
    assert_fails(with("Total,3,9,9216"), "line 5: \"Total\" adds up the other rows");
    for row in ["sum,3,9,4096", "concat,3,9,9216"] {
        assert!(stdout(with(row)).starts_with("buffers      4\n"));
    }
}

#[test]
fn too_little_memory_skips_the_search_or_is_an_error() {
    let job = Job::new("in", hard_csv(70_000));
    let within = |limit, args| job.command(args).env("TENSALLOC_LIMIT", limit).output().unwrap();
    assert_fails(within("16M", &[]), "there is no memory to plan");
    let summary = stdout(within("60M", &["--seconds", "1e9"]));
    assert!(summary.contains("too little memory to search"), "{summary}");
}

#[test]
fn a_trace_is_timed_by_its_events_and_aligned() {
    let job = Job::new("in", "# a, b\ns\na 7 100 0\na 8 64 0\nf 7\na 7 128 0\n");
    let rows = "7,1,3,100,64,64\n8,2,5,64,64,0\n7_2,4,5,128,64,64\n";
    let header = "id,lower,upper,size,alignment,offset";
    assert_eq!(stdout(job.run(&["-o", "-"])), format!("{header}\n{rows}"));
    assert_fails(Job::new("in", "a 1 8 0\nf 1\nf 1\n").run(&[]), "in: line 3: double free");
    let huge = format!("s\na 1 {} 0\n", u64::MAX);
    assert_fails(Job::new("in", huge).run(&[]), "in: line 2: buffer \"1\": its size");
}

#[test]
fn a_plan_is_for_one_device() {
    let job = Job::new("in", "v 2\na 1 8 0\na 2 9 0 device=cuda:0\nf 1\na 3 0 5 device=cuda:0\n");
    assert_fails(job.run(&[]), "line 3: blocks are on both cpu and cuda:0");
    assert_fails(job.run(&["--device", "cuda:1"]), "no block is on cuda:1: try --device cuda:0");
    let output = job.run(&["--device", "cuda:0", "-o", "-"]);
    assert!(output.stderr.starts_with(b"warning: in: it has several streams"));
    assert!(stdout(output).ends_with("offset\n2,1,4,9,64,0\n3,3,4,0,64,0\n"));
}

#[test]
fn nothing_is_lost_to_a_bad_output_or_a_bad_input() {
    let job = Job::new("in", hard_csv(3000));
    let never = |args: &[&str]| job.command(args).args(["--seconds", "1e9"]).output().unwrap();
    assert_fails(never(&["-o", "absent/plan.csv"]), "cannot write absent/plan.csv");
    assert_fails(never(&["--svg", "."]), "this is a folder");
    assert_fails(never(&["-o", "./in"]), "the input would be replaced");
    assert_fails(never(&["-o", "out", "--svg", "./out"]), "name the same file");
    assert_eq!(job.run(&["--seconds", "-1"]).status.code(), Some(2));

    let job = Job::new("in", "id,size\n");
    fs::write(job.folder.path().join("plan.csv"), PLAN).unwrap();
    assert_fails(job.run(&["-o", "plan.csv"]), "no column lower");
    assert_eq!(job.read("plan.csv"), PLAN);
}

#[test]
fn the_picture_has_the_buffers_and_the_bound() {
    let job = Job::new("in", CSV.replace('y', "<y&>"));
    stdout(job.run(&["--svg", "plan.svg"]));
    let svg = job.read("plan.svg");
    let place = r#"<rect x="270.00" y="448.00" width="540.000" height="112.000""#;
    let rectangle = svg.lines().find(|line| line.starts_with(place)).expect(&svg);
    assert!(rectangle.contains("<title>&lt;y&amp;&gt;: 1024 bytes at 0, live from 1 up to 3<"));
    assert!(svg.contains("lower bound, 5.00 KiB") && svg.contains(r#""bound" d="M0 0.00h1080""#));

    let job = Job::new("in", hard_csv(9000));
    stdout(job.run(&["--svg", "plan.svg", "--seconds", "0"]));
    let svg = job.read("plan.svg");
    assert!(svg.contains("The 5000 smallest are grey") && svg.matches("<rect x").count() == 4000);

    let trace = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/version-1.trace");
    let widest = format!("id,lower,upper,size\nx,0,{},{}\n", u64::MAX, i64::MAX);
    for input in [String::new(), widest, fs::read_to_string(trace).unwrap()] {
        let job = Job::new("in", input);
        stdout(job.run(&["--svg", "plan.svg"]));
        assert!(
            job.read("plan.svg").ends_with("</svg>\n") && !job.read("plan.svg").contains("NaN")
        );
    }
}

#[test]
fn the_budget_ends_a_search() {
    let job = Job::new("in", hard_csv(3000));
    let summary = stdout(job.run(&["--seconds", "0.2", "--json", "-o", "plan.csv"]));
    let summary: Value = serde_json::from_str(&summary).unwrap();
    assert_eq!(summary["ended"], "time");
    assert_eq!(summary["total_bytes"], checked_total(&job.read("plan.csv")));
}

#[cfg(target_os = "linux")]
#[test]
fn progress_is_shown_and_ctrl_c_writes_the_best_plan_so_far() {
    use rustix::process::{Pid, Signal, kill_process};
    use rustix::pty::{self, OpenptFlags};
    use std::io::{self, BufRead, BufReader};
    use std::process::Stdio;

    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = pty::openpt(flags).unwrap();
    pty::unlockpt(&screen).unwrap();
    let job = Job::new("in", hard_csv(3000));
    let child = job
        .command(&["--seconds", "1e9", "--json", "-o", "plan.csv", "--svg", "plan.svg"])
        .env("TERM", "xterm")
        .env_remove("NO_COLOR")
        .stdout(Stdio::piped())
        .stderr(pty::ioctl_tiocgptpeer(&screen, flags).unwrap())
        .spawn()
        .unwrap();
    let mut screen = BufReader::new(fs::File::from(screen));
    assert!((&mut screen).split(b' ').any(|word| word.unwrap() == b"bound"));
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    // A terminal that nobody has open ends with an error.
    let _ = io::copy(&mut screen, &mut io::sink());
    let summary: Value = serde_json::from_str(&stdout(child.wait_with_output().unwrap())).unwrap();
    assert_eq!(summary["ended"], "interrupted");
    assert_eq!(summary["total_bytes"], checked_total(&job.read("plan.csv")));
    assert!(job.read("plan.svg").ends_with("</svg>\n"));
}
