// Reads image files for sending, and shows them as thumbnails.
import { element, fromTemplate } from "./dom.js";

const MAX_SIDE = 2048; // pixels
const MAX_BYTES = 2 << 20;
const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp"];

// A data URL. A phone's photo is scaled down, since it is stored, and sent again with every later message.
export async function readImage(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  try {
    if (scale === 1 && file.size <= MAX_BYTES && SENT_AS_THEY_ARE.includes(file.type)) return await dataUrlOf(file);
    const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
    const canvas = element("canvas", { width, height });
    const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
    pen.fillRect(0, 0, width, height);
    pen.drawImage(bitmap, 0, 0, width, height);
    return canvas.toDataURL("image/jpeg", 0.92);
  } finally {
    bitmap.close();
  }
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

// With `onRemove`, each has a button that calls it with the image. An image that was not saved shows its name.
export function showThumbnails(list, images, imageUrls, onRemove) {
  const contents = JSON.stringify([Boolean(onRemove), images.map(({ id }) => [id, imageUrls.has(id)])]);
  if (list.dataset.contents === contents) return;
  list.dataset.contents = contents;
  const thumbnail = (image) => {
    const item = fromTemplate("thumbnail");
    const remove = item.querySelector("button");
    const src = imageUrls.get(image.id);
    item.prepend(src ? element("img", { src, alt: image.name }) : element("span", {}, image.name));
    remove.setAttribute("aria-label", `Remove ${image.name}`);
    remove.onclick = () => onRemove(image);
    remove.hidden = !onRemove;
    return item;
  };
  list.replaceChildren(...images.map(thumbnail));
}
