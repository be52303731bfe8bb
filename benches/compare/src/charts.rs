//! The two charts of `docs/performance.md`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;

use workloads::Suite;
use workloads::program::{BUSY, WEIGHTS};

use crate::allocators::{self, Allocator, BASELINE, Role};
use crate::idle::{Curve, IDLE};
use crate::report::SUITES;
use crate::results::{MIB, RSS_MIB, Results, WALL_MS};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

const SIZE: (u32, u32) = (960, 400);
const LEGEND_WIDTH: u32 = 170;
const FONT: &str = "sans-serif";
const GRID: RGBColor = RGBColor(232, 232, 232);
const NOTE: RGBColor = RGBColor(110, 110, 110);

/// Okabe and Ito's palette, which colour-blind readers can tell apart, in the allocators' order.
const PALETTE: [RGBColor; 6] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(60, 60, 60),
];

/// A peer that is set never to purge has the colour of its default, and is drawn hollow or dashed.
fn colour(allocator: &Allocator) -> RGBColor {
    let name = match allocator.role {
        Role::NoPurge(default) => default,
        _ => allocator.name,
    };
    let index = allocators::ALL.iter().position(|a| a.name == name);
    PALETTE[index.unwrap_or(0) % PALETTE.len()]
}

fn marker<Point>(allocator: &Allocator, at: Point) -> Circle<Point, i32> {
    let colour = colour(allocator);
    match allocator.role {
        Role::Subject => Circle::new(at, 8, colour.filled()),
        Role::NoPurge(_) => Circle::new(at, 7, colour.stroke_width(2)),
        _ => Circle::new(at, 5, colour.filled()),
    }
}

fn line(area: &mut Chart, allocator: &Allocator, points: Vec<(f64, f64)>) -> Result<()> {
    let pen = |width| colour(allocator).stroke_width(width);
    match allocator.role {
        Role::Subject => area.draw_series(LineSeries::new(points, pen(4)))?,
        Role::NoPurge(_) => area.draw_series(DashedLineSeries::new(points, 6, 5, pen(2)))?,
        _ => area.draw_series(LineSeries::new(points, pen(2)))?,
    };
    Ok(())
}

/// Writes an SVG file with a plot on the left and a key to the allocators on the right.
fn figure(
    path: &Path,
    allocators: &[&Allocator],
    plot: impl FnOnce(&Area) -> Result<()>,
    key: impl Fn(&Area, &Allocator, i32) -> Result<()>,
) -> Result<()> {
    let mut svg = String::new();
    {
        let root = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        root.fill(&WHITE)?;
        let (left, right) = root.split_horizontally(SIZE.0 - LEGEND_WIDTH);
        plot(&left)?;
        for (allocator, y) in allocators.iter().zip((56..).step_by(26)) {
            key(&right, allocator, y)?;
            right.draw(&Text::new(allocator.name, (38, y - 6), (FONT, 16)))?;
        }
        root.present()?;
    }
    std::fs::write(path, svg).with_context(|| format!("writing {}", path.display()))?;
    eprintln!("wrote {}", path.display());
    Ok(())
}

/// Draws axes that run from zero to `max`.
fn axes<'a, 'b>(
    area: &'a Area<'b>,
    title: &str,
    max: (f64, f64),
    names: (&str, &str),
) -> Result<Chart<'a, 'b>> {
    let mut chart = ChartBuilder::on(area)
        .caption(title, (FONT, 20))
        .margin(14)
        .x_label_area_size(42)
        .y_label_area_size(54)
        .build_cartesian_2d(0.0..max.0, 0.0..max.1)?;
    let tick = |value: &f64| ((value * 100.0).round() / 100.0).to_string();
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .label_style((FONT, 15))
        .x_labels(8)
        .y_labels(8)
        .x_label_formatter(&tick)
        .y_label_formatter(&tick)
        .x_desc(names.0)
        .y_desc(names.1)
        .draw()?;
    Ok(chart)
}

/// A corner that leaves some room beyond every point.
fn corner(points: impl Iterator<Item = (f64, f64)>) -> (f64, f64) {
    let (x, y) = points.fold((0.0, 0.0), |max, (x, y)| (x.max(max.0), y.max(max.1)));
    (x * 1.1, y * 1.1)
}

/// For each suite, every allocator's geometric means of time and peak RSS.
pub fn time_against_memory(results: &Results, path: &Path) -> Result<()> {
    let allocators: Vec<_> =
        results.measured_allocators().filter(|a| a.role.is_charted()).collect();
    let mut panels = Vec::new();
    for (suite, title) in SUITES.into_iter().filter(|(suite, _)| *suite != Suite::HeldOut) {
        let workloads = results.averaged_workloads(suite);
        let point = |allocator: &&Allocator| {
            let mean = |metric| results.mean_ratio(metric, &workloads, allocator.name);
            mean(RSS_MIB).zip(mean(WALL_MS))
        };
        if !workloads.is_empty() {
            let points = allocators.iter().map(point).collect::<Option<Vec<_>>>();
            let gap = || format!("every workload needs runs on {BASELINE} and on each allocator");
            panels.push((title, points.with_context(gap)?));
        }
    }
    ensure!(!panels.is_empty(), "the results hold no runs");
    let plot = |area: &Area| {
        let rss = format!("peak RSS over {BASELINE}'s");
        let time = format!("time over {BASELINE}'s");
        for (area, (title, points)) in area.split_evenly((1, panels.len())).iter().zip(&panels) {
            let title = format!("{title} (lower left is better)");
            let mut chart = axes(area, &title, corner(points.iter().copied()), (&rss, &time))?;
            chart.draw_series(allocators.iter().zip(points).map(|(a, &at)| marker(a, at)))?;
        }
        Ok(())
    };
    let key = |area: &Area, allocator: &Allocator, y| Ok(area.draw(&marker(allocator, (18, y)))?);
    figure(path, &allocators, plot, key)
}

/// RSS against time.
pub fn busy_then_idle(curves: &[Curve], path: &Path) -> Result<()> {
    let (busy, end) = (BUSY.as_secs_f64(), (BUSY + IDLE).as_secs_f64());
    let (_, top) = corner(curves.iter().flat_map(|curve| curve.points.clone()));
    let plot = |area: &Area| {
        let live = WEIGHTS as f64 / MIB;
        let title = format!("Busy for {busy} s, then idle with {live} MiB live");
        let mut chart = axes(area, &title, (end, top), ("seconds", "RSS in MiB"))?;
        let shade = NOTE.mix(0.1).filled();
        chart.draw_series([Rectangle::new([(0.0, 0.0), (busy, top)], shade)])?;
        // In reverse, so that tensalloc lies on top.
        for curve in curves.iter().rev() {
            line(&mut chart, curve.allocator, curve.points.clone())?;
        }
        Ok(())
    };
    let key = |area: &Area, allocator: &Allocator, y| {
        let swatch = area.clone().shrink((4, y - 4), (28, 9));
        let mut chart = ChartBuilder::on(&swatch).build_cartesian_2d(0.0..1.0, -1.0..1.0)?;
        line(&mut chart, allocator, vec![(0.0, 0.0), (1.0, 0.0)])
    };
    let allocators: Vec<_> = curves.iter().map(|curve| curve.allocator).collect();
    figure(path, &allocators, plot, key)
}
