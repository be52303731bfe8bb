
// The page: a header, and one device at a time.

const view = html("div", {});

function showDevice(device) {
  const sections = [
    tiles(device),
    timelineSection(device),
    device.failureCount && failureSection(device),
    device.peak.live && peakSection(device),
    planSection(device),
    device.sizes.length && sizeSection(device),
  ];
  view.replaceChildren(...sections.filter(Boolean));
}

const { devices, end } = report;
const fullest = devices.reduce((most, device) => (device.peak.live > most.peak.live ? device : most), devices[0]);
const facts = [
  plural(end.event, "event"),
  end.step && plural(end.step, "step"),
  isTimed && duration(end.time),
  devices.length > 1 ? plural(devices.length, "device") : fullest && !fullest.isHost && fullest.name,
];
const label = (device) =>
  `${device.name} · ${size(device.peak.live)}${device.failureCount ? " · out of memory" : ""}`;

document.title = `${report.name} · tensalloc report`;
fill(document.querySelector("main"), {}, [
  html("header", {},
    html("h1", {}, report.name),
    html("div", { class: "muted" }, facts.filter(Boolean).join(" · ")),
    report.leftOut && note(`Only the first ${devices.length} devices are shown, which leaves out ${plural(report.leftOut, "event")}.`)),
  devices.length > 1 && html("nav", { "aria-label": "Devices" }, choices(devices.map((it) => [it, label(it)]), fullest, showDevice)),
  view,
  html("footer", {}, `Made by tensalloc ${report.version}.`),
]);
if (fullest) showDevice(fullest);
else view.append(html("section", {}, html("p", {}, "The trace has no allocations.")));
