use super::*;

const HEADER: &str = "job_id,submission_time,duration,num_gpu";

fn facts(text: &str) -> Vec<(String, Millis, Millis, u32)> {
    let jobs = Trace::parse(text).unwrap().jobs;
    jobs.into_iter().map(|job| (job.id, job.submitted, job.duration, job.gpus)).collect()
}

#[test]
fn a_file_saved_by_a_spreadsheet_reads_like_a_clean_one() {
    let clean = facts(&format!("{HEADER}\na,1200,30.5,8\nb,1234567,60,1\n"));
    assert_eq!(clean[0], ("a".into(), 1_200_000, 30_500, 8));
    for saved in [
        "job_id,submission_time,duration,num_gpu\r\na,1200,30.5,8\r\nb,1234567,60,1",
        "job_id,submission_time,duration,num_gpu\ra,1200,30.5,8\rb,1234567,60,1\r",
        "Jobs, March\n\n,Job ID,Submission Time,DURATION,Num GPU,\n,a,1200,30.5,8.0,\n,,,,,\n,b,1234567,60,1,\n",
        "sep=;\njob_id;submission_time;duration;num_gpu\na;1.200;30,5;8\nb;1.234.567;60;1\n",
        "num_gpu\tjob_id\tduration\tsubmission_time\n8\ta\t30.5\t1 200\n1\tb\t1m\t1.234567E+06\n",
        "job_id,submission_time,duration,num_gpu\n a ,\"1,200\",30.5,8\nb,\"1,234,567\",0:01:00,1\n",
        "job_id,submission_time,duration,num_gpu\nb,1234567,60,1\njob_id,submission_time,duration,num_gpu\na,1200,30.5,8\n",
    ] {
        assert_eq!(facts(saved), clean, "{saved:?}");
    }
}

#[test]
fn jobs_submitted_together_keep_the_order_of_the_file() {
    let ids: Vec<_> =
        facts(&format!("{HEADER}\nz,5,1,1\ny,0,1,1\nx,5,1,1\n")).into_iter().map(|job| job.0).collect();
    assert_eq!(ids, ["y", "z", "x"]);
}

#[test]
fn optional_columns_are_read_and_unknown_ones_are_named() {
    let text = format!(
        "{HEADER},queue,priority,time_limit,preemptible,colour\n\
         a,2025-01-31 14:30:00,1-00:00:10,1,Red,-5,2d,TRUE,x\n\
         b,2025-01-31T15:30:01+01:00,1,1,,,UNLIMITED\n"
    );
    let Trace { jobs, warnings } = Trace::parse(&text).unwrap();
    let [a, b] = &jobs[..] else { panic!("{jobs:?}") };
    assert_eq!(
        (a.duration, a.priority, a.time_limit, a.preemptible),
        (86_410_000, -5, Some(172_800_000), true)
    );
    assert_eq!((a.queue.as_deref(), b.queue.as_deref(), b.time_limit), (Some("red"), None, None));
    assert_eq!(b.submitted - a.submitted, 1000);
    assert_eq!(warnings, [r#"these columns are not used: ["colour"]"#]);
}

#[test]
fn dates_may_be_written_in_any_way_that_has_one_meaning() {
    let at = |time| facts(&format!("{HEADER}\na,{time},1,1\n"))[0].1;
    for time in ["2025/02/01 14:30:00", "01.02.2025 14:30", "1 Feb 2025 14:30:00"] {
        assert_eq!(at(time), at("2025-02-01T14:30:00Z"), "{time}");
    }
}

#[test]
fn one_date_that_has_one_meaning_shows_the_order_of_the_others() {
    let times = |first, second| Trace::parse(&format!("{HEADER}\na,{first},1,1\nb,{second},1,1\n"));
    let clean = times("2025-02-01 09:00", "2025-01-13 14:30");
    assert_eq!(times("01/02/2025 09:00:00", "13/01/2025 14:30:00"), clean);
    assert_eq!(times("2/1/25 9:00 AM", "1/13/25 2:30 PM"), clean);
    let error = times("01/02/2025 09:00", "03/02/2025 09:00").unwrap_err();
    assert!(error.starts_with("line 2:") && error.contains("could be 2025-02-01 or 2025-01-02"), "{error}");
    assert!(times("13/01/2025 09:00", "01/13/2025 09:00").unwrap_err().contains("another order"));
}

#[test]
fn a_spreadsheets_serial_dates_are_read_as_dates_or_refused() {
    let in_days = format!("{HEADER}\na,45670.604166667,0.0416666667,1\nb,45671.5,0.125,1\n");
    assert!(Trace::parse(&in_days).unwrap_err().contains("could be seconds, or days"));
    let trace = |heading, first, second| {
        Trace::parse(&format!("job_id,{heading},duration,num_gpu\na,{first},1,1\nb,{second},1,1\n"))
    };
    let dates = trace("submission_time", "2025-01-31 14:30", "2025-02-01 12:00");
    assert_eq!(trace("submission_time", "45688.6041666667", "45689.5"), dates);
    assert_eq!(trace("submission_days", "45688.60417", "45689.5"), dates);
    for number in ["45688.60417", "45688.1234567891"] {
        assert!(trace("submission_time", number, "45689.5").unwrap_err().contains("count of days"));
    }
    assert_eq!(trace("submission_seconds", "45688.25", "45689.5").unwrap().jobs[0].submitted, 45_688_250);
    assert_eq!(trace("submission_time", "45688.25", "0").unwrap().jobs[1].submitted, 45_688_250);
}

#[test]
fn a_row_of_totals_is_left_out_with_a_warning() {
    let trace = Trace::parse(&format!("{HEADER}\na,0,1,1\nb,1,1,1\nTotal,,2,2\n")).unwrap();
    assert_eq!(trace.jobs.len(), 2);
    assert!(trace.warnings[0].starts_with("line 4 holds totals"));
}

#[test]
fn a_bad_row_is_named_by_its_line_under_every_line_end() {
    for (row, expected) in [
        ("b,1,soon,1", "duration \"soon\" is not a duration"),
        ("b,1,NaN,1", "duration \"NaN\" is not a duration"),
        ("b,1,2:30,1", "duration \"2:30\" could be hours or minutes"),
        ("b,1,-4,1", "duration \"-4\" is negative"),
        ("b,1,1e30,1", "duration \"1e30\" is more than ten years"),
        ("b,1,1,0.5", "num_gpu \"0.5\" is not a whole number"),
        ("b,1,1", "num_gpu is empty"),
        ("b,1,200,1,1", "the row has 5 cells and the header 4"),
        ("b,1700000000000,1,1", "submission_time \"1700000000000\" is too large"),
        ("b,01/02/2024 10:00,1,1", "submission_time \"01/02/2024 10:00\" could be 2024-02-01 or"),
        ("b,2024-02-01 10:00,1,1", "submission_time \"2024-02-01 10:00\" is not written like"),
        ("\"b,1,1,1", "a quotation mark is not closed"),
    ] {
        for end in ["\n", "\r\n", "\r"] {
            let text = ["A title", HEADER, "a,0,1,1", "", "", row, "c,0,1,1"].join(end);
            let error = Trace::parse(&text).unwrap_err();
            assert!(error.starts_with(&format!("line 6: {expected}")), "{error}");
        }
    }
}

#[test]
fn a_number_that_could_be_read_two_ways_is_refused() {
    let error = Trace::parse("job_id;submission_time;duration;num_gpu\na;0;1.234;1\n").unwrap_err();
    assert!(error.starts_with("line 2: duration \"1.234\" could be 1.234 or 1234"), "{error}");
}

#[test]
fn a_bad_header_is_explained() {
    for (text, expected) in [
        ("", "found no header"),
        ("a,0,1,1\n", "found no header"),
        ("job_id,submission_time,num_gpu\n", "line 1: the header lacks duration"),
        (
            "job_id,submission_time,duration,num_gpu,Duration\n",
            "line 1: the header has two columns for duration",
        ),
        (HEADER, "there is no job below the header"),
    ] {
        let error = Trace::parse(text).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}
