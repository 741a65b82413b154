/** Each widget's module. The view comes from the Lab extension, or is sent once per kernel. */
import type { WidgetModel, WidgetRenderer } from './renderer.ts';

interface RenderContext {
  model: WidgetModel;
  el: HTMLElement;
  host: { getModel(reference: string): Promise<WidgetModel> };
}

async function loadRenderer({ model, host }: RenderContext): Promise<WidgetRenderer> {
  const source = (await host.getModel(model.get('code'))).get('source');
  const url = URL.createObjectURL(new Blob([source], { type: 'text/javascript' }));
  return (await import(url)).renderWidget;
}

export default {
  async render(context: RenderContext) {
    const page = globalThis as { osorchView?: WidgetRenderer | Promise<WidgetRenderer> };
    const renderWidget = await (page.osorchView ??= loadRenderer(context));
    return renderWidget(context.model, context.el);
  }
};
