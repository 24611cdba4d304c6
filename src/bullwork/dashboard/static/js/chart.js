// A time chart that follows its box's size and the theme.

import { h, patch } from "./dom.js";

const HEIGHT = 150;
const FONT = `11px ${getComputedStyle(document.body).fontFamily}`;
const hour = (time) => new Date(time * 1000).toLocaleTimeString("en-GB", { hour: "2-digit", minute: "2-digit" });

// A canvas cannot read CSS variables, so an element resolves them.
function colour(name, alpha = 1) {
  const probe = document.body.appendChild(h("span"));
  probe.style.color = `var(--${name})`;
  const [red, green, blue] = getComputedStyle(probe).color.match(/[\d.]+/g);
  probe.remove();
  return `rgb(${red} ${green} ${blue} / ${alpha})`;
}

export class Chart {
  // Each series is {label, tone, fill}; `bars` draws them as columns, each in front of the one before.
  constructor(box, { series, format, bars, steps }) {
    this.box = box;
    const tip = h("div.tip", { hidden: true });
    const axis = { stroke: () => colour("muted"), font: FONT, ticks: { show: false }, gap: 6 };
    const line = ({ label, tone, fill }) => ({
      label,
      stroke: () => colour(tone),
      fill: (bars || fill) && (() => colour(tone, bars ? 1 : 0.1)),
      width: bars ? 0 : 1.75,
      // A value between two gaps has no line, so it gets a dot.
      points: { show: false, size: 4, fill: () => colour(tone), filter: bars ? undefined : lonePoints },
      paths: bars ? uPlot.paths.bars({ size: [0.7, 12] }) : undefined,
    });
    const showTip = ({ cursor: { idx, left }, over }) => {
      tip.hidden = idx == null;
      if (tip.hidden) return;
      const row = ({ label, tone }, index) => {
        const value = this.values[index][idx];
        return h("div", h("span.swatch", { class: tone }, label), h("b", value == null ? "–" : format(value)));
      };
      patch(tip, [h("div.muted", hour(this.times[idx])), series.map(row)]);
      tip.style.left = `${left > over.clientWidth / 2 ? left - tip.offsetWidth - 10 : left + 10}px`;
    };
    const options = {
      width: box.clientWidth,
      height: HEIGHT,
      padding: [8, 14, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false, y: false }, points: { show: false } },
      scales: {
        // Room for the outer halves of the first and last columns.
        x: {
          range: (_, first, last) => [
            first - (bars ? (last - first) / 120 : 0),
            last + (bars ? (last - first) / 120 : 0),
          ],
        },
        y: { range: (_, low, high) => [0, high > 0 ? high * 1.12 : 1] },
      },
      axes: [
        { ...axis, size: 24, space: 62, grid: { show: false }, values: (_, times) => times.map(hour) },
        {
          ...axis,
          size: 54,
          space: 32,
          incrs: steps,
          grid: { stroke: () => colour("line"), width: 1 },
          values: (_, values) => values.map((value) => (value ? format(value) : "0")),
        },
      ],
      series: [{}, ...series.map(line)],
      hooks: { setCursor: [showTip] },
    };
    this.bars = bars;
    this.plot = new uPlot(options, [[], ...series.map(() => [])], box);
    this.plot.over.append(tip);
    this.observer = new ResizeObserver(() => this.plot.setSize({ width: box.clientWidth, height: HEIGHT }));
    this.observer.observe(box);
  }

  show(times, values) {
    Object.assign(this, { times, values });
    // Columns stack: each is drawn as high as itself and all that will cover it.
    const stacked = (own, index) =>
      own.map((_, at) => values.slice(index).reduce((total, each) => total + each[at], 0));
    this.plot.setData([times, ...(this.bars ? values.map(stacked) : values)]);
  }

  close() {
    this.observer.disconnect();
    this.plot.destroy();
  }
}

function lonePoints(plot, series) {
  const values = plot.data[series];
  return [...values.keys()].filter((at) => values[at] != null && values[at - 1] == null && values[at + 1] == null);
}
