// Uses a flame graph's page as a reader would, and leaves what it saw in the page as JSON.
const boxes = () => [...document.querySelectorAll("#graph div")];
const box = (name) => boxes().findLast((div) => div.textContent === name);
const seen = { boxes: boxes().map((div) => [div.textContent, div.offsetTop, div.getBoundingClientRect().width]) };

document.getElementById("search").value = "MOVE_";
document.getElementById("search").dispatchEvent(new Event("input"));
seen.found = boxes().filter((div) => div.matches(".found")).map((div) => div.textContent);
box("named_task").dispatchEvent(new MouseEvent("mousemove", { bubbles: true }));
seen.tip = document.getElementById("tip").textContent;
box("named_task").click();
seen.zoomed = box("named_task").offsetWidth === box("all").offsetWidth;
document.getElementById("reset").click();
seen.reset = boxes().length === seen.boxes.length;
document.body.textContent = `SEEN${encodeURIComponent(JSON.stringify(seen))}SEEN`;
