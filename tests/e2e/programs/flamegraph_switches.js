// Tries each switch of a flame graph's page, and leaves the functions' widths, in percent, in the page as JSON.
const functions = () => [...document.querySelectorAll("#graph div")].filter((div) => !["all", "task"].includes(div.textContent));
const describe = (value) => Object.fromEntries(functions().map((div) => [div.textContent, value(div)]));
const widths = () => describe((div) => Math.round(100 * div.offsetWidth / div.parentElement.offsetWidth));
const choose = (id, value) => {
  document.getElementById(id).value = value;
  document.getElementById(id).dispatchEvent(new Event("change"));
  return widths();
};

const seen = { at_first: widths(), has_sides: document.getElementById("side").offsetWidth > 0 };
seen.colours = describe((div) => {
  const [red, , blue] = getComputedStyle(div).backgroundColor.match(/\d+/g).map(Number);
  return red > blue ? "red" : "blue";
});
seen.off = choose("time", "off");
seen.all = choose("time", "all");
choose("time", "on");
seen.before = choose("side", "before");
document.body.textContent = `SEEN${encodeURIComponent(JSON.stringify(seen))}SEEN`;
